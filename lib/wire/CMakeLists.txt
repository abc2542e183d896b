add_library(statecache_wire STATIC address.cpp frame.cpp messages.cpp)
target_link_libraries(statecache_wire PUBLIC statecache_model statecache_util)
