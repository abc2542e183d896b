statecache_test(cli
  SOURCES harness.cpp formats_test.cpp offline_test.cpp store_test.cpp
  LIBRARIES statecache_cli statecache_test_support)
target_compile_definitions(cli_test PRIVATE STATECACHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_dependencies(cli_test statecache)
