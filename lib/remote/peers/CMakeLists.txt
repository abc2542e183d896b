find_package(OpenSSL 3 REQUIRED)

add_library(statecache_peers STATIC
  announcer.cpp directory.cpp fleet_key.cpp holders.cpp networks.cpp resp.cpp settings.cpp valkey.cpp)
target_link_libraries(statecache_peers
  PUBLIC statecache_client statecache_protocol statecache_store statecache_tls PRIVATE OpenSSL::Crypto)
