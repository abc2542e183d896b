pkg_check_modules(libzstd REQUIRED IMPORTED_TARGET GLOBAL libzstd)

add_library(statecache_remote STATIC
  envelope.cpp exports.cpp fetch_queue.cpp fleet_remover.cpp imports.cpp names.cpp parallel.cpp pull.cpp
  puller.cpp shortfall.cpp tier.cpp
  bucket/ancestry.cpp bucket/bundle.cpp bucket/bundle_index.cpp bucket/bundle_reader.cpp
  bucket/bundle_writer.cpp bucket/download.cpp bucket/ends.cpp bucket/evicted_objects.cpp bucket/fetcher.cpp
  bucket/label.cpp bucket/last_uses.cpp bucket/object_body.cpp bucket/outgoing_object.cpp bucket/search.cpp
  bucket/sweep.cpp bucket/upload_queue.cpp bucket/uploader.cpp bucket/use_log.cpp bucket/use_recorder.cpp
  clears/clear_board.cpp clears/clear_log.cpp clears/clear_rules.cpp clears/clear_sync.cpp clears/evictions.cpp)
target_link_libraries(statecache_remote PUBLIC statecache_peers statecache_s3 statecache_store PRIVATE statecache_codec PkgConfig::libzstd)
