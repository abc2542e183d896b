add_library(statecache_eviction STATIC
  ghost_caches.cpp recording.cpp reuse_estimate.cpp reuse_tracker.cpp simulator.cpp trace.cpp write_budget.cpp)
target_link_libraries(statecache_eviction PUBLIC statecache_util)
