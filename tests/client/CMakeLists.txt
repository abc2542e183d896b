find_package(nlohmann_json REQUIRED)
find_package(OpenSSL 3 REQUIRED)

statecache_test(client
  SOURCES capture_test.cpp fault_test.cpp keyed_block_test.cpp packing_test.cpp protocol_test.cpp
    read_blocks_test.cpp ring_test.cpp round_trip_test.cpp tls_test.cpp token_test.cpp view_test.cpp
  LIBRARIES statecache_test_support statecache_tls nlohmann_json::nlohmann_json OpenSSL::Crypto)
