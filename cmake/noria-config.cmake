# find_package(noria) gives noria::noria and noria::noria_formats, and each with _static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/noria-targets.cmake)
