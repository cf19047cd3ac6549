# The library that injects faults, and the test programs that steer it.
add_library(faults SHARED calls.c imports.c ledger.c)
target_link_libraries(faults PRIVATE Threads::Threads)

add_library(faults_support STATIC devices.c model.c sweep.c)
target_link_libraries(faults_support PUBLIC faults fake_cuda test_support)

get_directory_property(programs DIRECTORY .. BUILDSYSTEM_TARGETS)
list(FILTER programs INCLUDE REGEX "^test_(storage|faults)_")
foreach(program ${programs})
  target_link_libraries(${program} PRIVATE faults_support)
endforeach()
