# The extension noria._core: one file for every Python from 3.11 on, with libnoria inside it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB extension_sources CONFIGURE_DEPENDS python/noria/ext/*.c)
add_library(noria_core MODULE ${extension_sources} ${sources})
# NORIA_API is empty so that another libnoria in the same process cannot take the place of ours.
target_compile_definitions(noria_core PRIVATE Py_LIMITED_API=0x030B0000 NORIA_API=)
target_include_directories(noria_core PRIVATE include src)
target_include_directories(noria_core SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_link_libraries(noria_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)

# A lease passes through many small functions, so the runtime is optimized together with its caller.
include(CheckIPOSupported)
check_ipo_supported(RESULT whole_program)
set_target_properties(noria_core PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${whole_program})
target_compile_options(noria_core PRIVATE -fno-plt)
set_target_properties(noria_core PROPERTIES OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so
                                            C_VISIBILITY_PRESET hidden)

if(SKBUILD)
  install(TARGETS noria_core LIBRARY DESTINATION noria COMPONENT python)
else()
  set_target_properties(noria_core PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/noria)
endif()
