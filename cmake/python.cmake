# The extension noria._core: one file for every Python from 3.11 on, with libnoria inside it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB extension_sources CONFIGURE_DEPENDS python/noria/ext/*.c)
if(NOT extension_sources)
  add_custom_target(noria_core)
  return()
endif()

add_library(noria_core MODULE ${extension_sources})
target_compile_definitions(noria_core PRIVATE Py_LIMITED_API=0x030B0000)
target_include_directories(noria_core SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_link_libraries(noria_core PRIVATE noria_static)
# Another libnoria in the same process must not take the place of ours.
target_link_options(noria_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(noria_core PROPERTIES OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so
                                            C_VISIBILITY_PRESET hidden)

if(SKBUILD)
  install(TARGETS noria_core LIBRARY DESTINATION noria COMPONENT python)
else()
  set_target_properties(noria_core PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/noria)
endif()
