add_library(statecache_wire STATIC address.cpp admin_line.cpp credential_file.cpp frame.cpp messages.cpp)
target_link_libraries(statecache_wire PUBLIC statecache_model statecache_util)
