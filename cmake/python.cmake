# The extension noria._core: one file for every Python from 3.11 on, with libnoria inside it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB extension_sources CONFIGURE_DEPENDS python/noria/ext/*.c)
add_library(noria_core MODULE ${extension_sources})
target_compile_definitions(noria_core PRIVATE Py_LIMITED_API=0x030B0000)
target_include_directories(noria_core SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_link_libraries(noria_core PRIVATE noria_inlined Threads::Threads ${CMAKE_DL_LIBS} m)

# A lease passes through many small functions, so the extension has a copy of the runtime that is
# optimized together with it. With NORIA_API empty, no other libnoria in the process replaces it.
add_library(noria_inlined OBJECT ${sources})
target_include_directories(noria_inlined PUBLIC include PRIVATE src)
target_compile_definitions(noria_inlined PUBLIC NORIA_API=)
target_compile_options(noria_inlined PUBLIC -fno-plt)
set_target_properties(noria_inlined PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
include(CheckIPOSupported)
check_ipo_supported(RESULT whole_program)
set_target_properties(noria_core noria_inlined PROPERTIES C_VISIBILITY_PRESET hidden
                      INTERPROCEDURAL_OPTIMIZATION ${whole_program})
set_target_properties(noria_core PROPERTIES OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so)

if(SKBUILD)
  install(TARGETS noria_core LIBRARY DESTINATION noria COMPONENT python)
else()
  set_target_properties(noria_core PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/noria)
endif()
