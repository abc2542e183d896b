find_package(OpenSSL 3 REQUIRED)

add_library(statecache_tls STATIC openssl_use.cpp tls_context.cpp tls_session.cpp)
target_link_libraries(statecache_tls PUBLIC statecache_protocol PRIVATE OpenSSL::SSL)
