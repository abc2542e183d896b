add_library(statecache_protocol STATIC address.cpp admin_line.cpp credential_file.cpp frame.cpp messages.cpp ring.cpp)
target_link_libraries(statecache_protocol PUBLIC statecache_tensor statecache_util)
