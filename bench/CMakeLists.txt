add_executable(statecache-bench
  codec_ggml.cpp codec_rates.cpp codecs.cpp extents.cpp load.cpp lookups.cpp main.cpp peers.cpp puts.cpp reads.cpp
  report.cpp restart.cpp valkey.cpp workload.cpp)
target_include_directories(statecache-bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(statecache-bench PRIVATE statecache_test_support statecache_codec statecache_protocol)
