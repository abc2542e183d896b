add_library(statecache_client STATIC
  admin.cpp capture.cpp client.cpp connection.cpp dial.cpp held_rows.cpp hit.cpp layout.cpp layout_copy.cpp pool.cpp
  process.cpp put.cpp put_queue.cpp segment_reader.cpp socket.cpp)
target_link_libraries(statecache_client PUBLIC statecache_model PRIVATE statecache_codec statecache_wire)

if(PROJECT_IS_TOP_LEVEL)
  add_library(statecache::client ALIAS statecache_client)
else()
  # A parent project gets the public headers alone: neither those of lib/ nor those of our dependencies.
  add_library(statecache_public INTERFACE)
  target_include_directories(statecache_public INTERFACE ${PROJECT_SOURCE_DIR}/include)
  target_compile_features(statecache_public INTERFACE cxx_std_20)
  target_link_libraries(statecache_public INTERFACE $<LINK_ONLY:statecache_client>)
  add_library(statecache::client ALIAS statecache_public)
endif()
