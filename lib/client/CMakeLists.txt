add_library(statecache_client STATIC
  admin.cpp capture.cpp client.cpp connection.cpp decode.cpp dial.cpp held_rows.cpp hit.cpp layout.cpp layout_copy.cpp
  pool.cpp process.cpp put.cpp put_queue.cpp route.cpp segment_reader.cpp socket.cpp)
target_link_libraries(statecache_client PUBLIC statecache_tensor PRIVATE statecache_codec statecache_protocol statecache_tls)
