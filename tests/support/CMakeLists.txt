find_package(nlohmann_json REQUIRED)
find_package(OpenSSL 3 REQUIRED)

# No GoogleTest here but in assertions.h, so that the benchmark can use the rest.
add_library(statecache_test_support STATIC certificates.cpp daemon.cpp files.cpp process.cpp tensors.cpp)
target_include_directories(statecache_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(statecache_test_support PRIVATE STATECACHE_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_link_libraries(statecache_test_support PUBLIC statecache::client statecache_util PRIVATE statecache_codec nlohmann_json::nlohmann_json OpenSSL::Crypto)
add_dependencies(statecache_test_support statecached)
