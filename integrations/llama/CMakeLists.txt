add_library(statecache_llama STATIC state_format.cpp translator.cpp)
target_include_directories(statecache_llama PRIVATE ${PROJECT_SOURCE_DIR}/integrations)
target_link_libraries(statecache_llama PUBLIC statecache_client PRIVATE statecache_codec)

# This is the top of the public API, and brings in the rest.
if(PROJECT_IS_TOP_LEVEL)
  add_library(statecache::client ALIAS statecache_llama)
else()
  # A parent project gets the public headers alone: neither those of lib/ nor those of our dependencies.
  add_library(statecache_public INTERFACE)
  target_include_directories(statecache_public INTERFACE ${PROJECT_SOURCE_DIR}/include)
  target_compile_features(statecache_public INTERFACE cxx_std_20)
  target_link_libraries(statecache_public INTERFACE $<LINK_ONLY:statecache_llama>)
  add_library(statecache::client ALIAS statecache_public)
endif()
