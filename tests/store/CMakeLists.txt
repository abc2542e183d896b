find_package(nlohmann_json REQUIRED)

statecache_test(store
  SOURCES budget_test.cpp disks_test.cpp extent_test.cpp feed_test.cpp limits_test.cpp memory_test.cpp
    oracle_test.cpp read_ahead_test.cpp recovery_test.cpp retention_test.cpp row_copier_test.cpp stepped_test.cpp
  LIBRARIES statecache_test_support statecache_protocol statecache_store nlohmann_json::nlohmann_json)
