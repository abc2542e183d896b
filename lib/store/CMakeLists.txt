find_package(Boost 1.81 CONFIG REQUIRED)
find_package(RocksDB REQUIRED)

add_library(statecache_store STATIC
  block_file.cpp budget.cpp control.cpp core.cpp data_dir.cpp database.cpp eviction_queue.cpp exchange.cpp
  fsck.cpp history.cpp import.cpp index.cpp keys.cpp leases.cpp loader.cpp manifest_registry.cpp
  matcher.cpp pins.cpp placement.cpp prefix_tree.cpp put.cpp put_files.cpp put_plan.cpp rating.cpp
  read_ahead.cpp reader.cpp rebuild.cpp records.cpp remover.cpp scrubber.cpp segment_encoder.cpp snapshot.cpp
  state_file.cpp store.cpp syncer.cpp tenancy.cpp upkeep.cpp write_back.cpp writing.cpp)
target_link_libraries(statecache_store
  PUBLIC statecache_eviction statecache_tensor statecache_files statecache_log Boost::headers
  PRIVATE statecache_codec RocksDB::rocksdb-shared)
