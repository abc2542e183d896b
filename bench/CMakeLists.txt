add_executable(statecache-bench
  codec_ggml.cpp codec_rates.cpp codecs.cpp extents.cpp load.cpp lookups.cpp main.cpp peers.cpp puts.cpp reads.cpp
  report.cpp restart.cpp sharing.cpp valkey.cpp workload.cpp)
target_include_directories(statecache-bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(statecache-bench PRIVATE statecache_test_support statecache_codec statecache_protocol)

add_library(lock_counter MODULE lock_counter.cpp)
target_include_directories(lock_counter PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(lock_counter PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(statecache-bench lock_counter)
target_compile_definitions(statecache-bench PRIVATE LOCK_COUNTER="$<TARGET_FILE:lock_counter>")
