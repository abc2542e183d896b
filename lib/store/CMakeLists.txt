find_package(Boost 1.81 CONFIG REQUIRED)
find_package(RocksDB REQUIRED)

add_library(statecache_store STATIC
  block_file.cpp data_dir.cpp database.cpp eviction.cpp files.cpp history.cpp index.cpp keys.cpp
  manifest_registry.cpp matcher.cpp prefix_tree.cpp records.cpp)
target_link_libraries(statecache_store
  PUBLIC statecache_model statecache_log Boost::headers
  PRIVATE statecache_codec RocksDB::rocksdb-shared)
