pkg_check_modules(libzstd REQUIRED IMPORTED_TARGET GLOBAL libzstd)

add_library(statecache_remote STATIC
  ancestry.cpp clear_log.cpp clear_rules.cpp download.cpp envelope.cpp evicted_objects.cpp evictions.cpp
  fetch_queue.cpp fetcher.cpp fleet_remover.cpp label.cpp names.cpp object_body.cpp outgoing_object.cpp
  parallel.cpp search.cpp sweep.cpp tier.cpp upload_queue.cpp uploader.cpp)
target_link_libraries(statecache_remote PUBLIC statecache_s3 statecache_store PRIVATE statecache_codec PkgConfig::libzstd)
