# What `cmake --install` gives: libraries, headers, a CMake package and pkg-config files.
include(CMakePackageConfigHelpers)

set(libraries noria)
if(NORIA_FORMATS)
  list(APPEND libraries noria_formats)
endif()

# Paths are relative to the .pc file, so that `--prefix` and moving the tree both work.
set(pc_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH pc_to_includes ${pc_dir} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

foreach(library ${libraries})
  install(TARGETS ${library} ${library}_static EXPORT noria)
  configure_file(cmake/${library}.pc.in ${library}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${library}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()
install(DIRECTORY include/ TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/noria)
write_basic_package_version_file(noria-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT noria NAMESPACE noria:: FILE noria-targets.cmake DESTINATION ${package_dir})
install(FILES cmake/noria-config.cmake ${PROJECT_BINARY_DIR}/noria-config-version.cmake
        DESTINATION ${package_dir})
