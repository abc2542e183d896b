add_library(statecache_eviction STATIC demand.cpp outlook.cpp simulator.cpp)
target_link_libraries(statecache_eviction PUBLIC statecache_util)
