find_package(CURL 7.87 REQUIRED)
find_package(EXPAT REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL 3 REQUIRED)

add_library(statecache_s3 STATIC
  address.cpp aws_config.cpp breaker.cpp bucket.cpp conditions.cpp credential_answer.cpp credential_fetch.cpp
  credential_keeper.cpp credential_source.cpp credentials.cpp location.cpp signature.cpp subprocess.cpp transfer.cpp
  xml.cpp)
target_link_libraries(statecache_s3 PUBLIC statecache_log
  PRIVATE CURL::libcurl EXPAT::EXPAT nlohmann_json::nlohmann_json OpenSSL::Crypto)
