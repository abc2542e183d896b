add_library(statecache_client STATIC
  admin.cpp block_batch.cpp capture.cpp client.cpp connection.cpp decode.cpp dial.cpp feed.cpp fill.cpp
  held_rows.cpp hints.cpp hit.cpp layout.cpp layout_copy.cpp piece_sender.cpp pool.cpp process.cpp put.cpp
  put_queue.cpp read_plan.cpp read_team.cpp route.cpp segment_checker.cpp segment_reader.cpp small_blocks.cpp socket.cpp
  tls_connector.cpp)
target_link_libraries(statecache_client PUBLIC statecache_tensor PRIVATE statecache_codec statecache_protocol statecache_tls)
