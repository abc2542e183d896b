find_package(nlohmann_json REQUIRED)

statecache_test(compat
  SOURCES aged_test.cpp frozen.cpp store_test.cpp wire_test.cpp
  LIBRARIES statecache_test_support nlohmann_json::nlohmann_json PkgConfig::xxhash)
target_compile_definitions(compat_test PRIVATE STATECACHE_COMPAT_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
