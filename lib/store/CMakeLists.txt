find_package(Boost 1.81 CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(RocksDB REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(statecache_store STATIC ${sources})
target_link_libraries(statecache_store
  PUBLIC statecache_eviction statecache_tensor statecache_system statecache_log Boost::headers
  PRIVATE statecache_codec OpenSSL::Crypto RocksDB::rocksdb-shared)
