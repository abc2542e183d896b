add_library(statecache_client STATIC
  admin.cpp client.cpp connection.cpp dial.cpp hit.cpp layout.cpp layout_copy.cpp pool.cpp process.cpp put.cpp
  segment_reader.cpp socket.cpp)
add_library(statecache::client ALIAS statecache_client)
target_link_libraries(statecache_client PUBLIC statecache_model PRIVATE statecache_codec statecache_wire)
