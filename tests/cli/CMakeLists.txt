find_package(nlohmann_json REQUIRED)

add_library(statecache_cli_harness STATIC harness.cpp)
target_compile_options(statecache_cli_harness PRIVATE -O0)
target_link_libraries(statecache_cli_harness PUBLIC statecache_test_support nlohmann_json::nlohmann_json GTest::gtest)
add_dependencies(statecache_cli_harness statecache)

statecache_test(cli
  SOURCES formats_test.cpp from_hf_test.cpp http_server.cpp large_files_test.cpp models_test.cpp offline_test.cpp
    store_test.cpp tls_test.cpp warm_list_test.cpp warm_test.cpp
  LIBRARIES statecache_cli statecache_cli_harness)
target_compile_definitions(cli_test PRIVATE STATECACHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
