pkg_check_modules(libzstd REQUIRED IMPORTED_TARGET GLOBAL libzstd)

add_library(statecache_remote STATIC
  clear_board.cpp clear_sync.cpp exports.cpp imports.cpp pull.cpp puller.cpp shortfall.cpp
  bundle.cpp bundle_index.cpp bundle_reader.cpp bundle_writer.cpp ends.cpp last_uses.cpp use_log.cpp
  use_recorder.cpp
  ancestry.cpp clear_log.cpp clear_rules.cpp download.cpp envelope.cpp evicted_objects.cpp evictions.cpp
  fetch_queue.cpp fetcher.cpp fleet_remover.cpp label.cpp names.cpp object_body.cpp outgoing_object.cpp
  parallel.cpp search.cpp sweep.cpp tier.cpp upload_queue.cpp uploader.cpp)
target_link_libraries(statecache_remote PUBLIC statecache_peers statecache_s3 statecache_store PRIVATE statecache_codec PkgConfig::libzstd)
