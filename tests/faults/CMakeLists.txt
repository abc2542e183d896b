# `./dev test faults` builds and runs these. They are no part of the default build, nor of ctest.
find_package(nlohmann_json REQUIRED)

add_library(fault_shim MODULE shim.cpp)
target_include_directories(fault_shim PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(fault_shim PRIVATE -U_FORTIFY_SOURCE -fno-sanitize=all)

add_library(fault_tests OBJECT
  crash_test.cpp damage_test.cpp every_step_test.cpp failing_disk_test.cpp fleet.cpp independence_test.cpp
  ledger.cpp power_loss.cpp scale_test.cpp several_disks_test.cpp stall_test.cpp ../compat/frozen.cpp)
target_compile_definitions(fault_tests PRIVATE
  FAULT_SHIM="$<TARGET_FILE:fault_shim>" STATECACHE_COMPAT_DIR="${PROJECT_SOURCE_DIR}/tests/compat")
target_compile_options(fault_tests PRIVATE -O0)
target_link_libraries(fault_tests PUBLIC statecache_test_support statecache_protocol nlohmann_json::nlohmann_json
  GTest::gtest_main)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_executable(faults_test)
target_link_libraries(faults_test PRIVATE fault_tests)
add_dependencies(faults_test fault_shim)

# A mutant has one safeguard taken out of its copy of one source, which replaces the library's. The suite
# passes only if the tests catch it.
function(mutate target source safeguard replacement)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${source})
  file(READ ${PROJECT_SOURCE_DIR}/${source} original)
  string(REPLACE "${safeguard}" "${replacement}" mutated "${original}")
  if(mutated STREQUAL original)
    message(FATAL_ERROR "${source} no longer holds '${safeguard}', which the mutant ${target} takes out")
  endif()
  file(GENERATE OUTPUT ${target}.cpp CONTENT "${mutated}")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp)
endfunction()

add_executable(statecached_without_sync ${PROJECT_SOURCE_DIR}/daemon/main.cpp)
target_link_libraries(statecached_without_sync PRIVATE statecache_daemon)
mutate(statecached_without_sync lib/store/write/syncer.cpp "file->sync()" "Status()")

add_executable(faults_test_without_checksum)
target_link_libraries(faults_test_without_checksum PRIVATE fault_tests)
mutate(faults_test_without_checksum lib/client/segment_reader.cpp
  "model::segment_checksum(file.key, item.segment, stored)" "uint64_t{item.segment.checksum + 0}")
