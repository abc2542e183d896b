find_package(OpenSSL 3 REQUIRED)

add_library(statecache_wire STATIC
  address.cpp admin_line.cpp credential_file.cpp frame.cpp messages.cpp openssl_use.cpp tls_context.cpp
  tls_session.cpp)
target_link_libraries(statecache_wire PUBLIC statecache_model statecache_util PRIVATE OpenSSL::SSL)
