find_package(CURL 7.87 REQUIRED)
find_package(EXPAT REQUIRED)

add_library(statecache_s3 STATIC breaker.cpp bucket.cpp location.cpp transfer.cpp xml.cpp)
target_link_libraries(statecache_s3 PUBLIC statecache_log PRIVATE CURL::libcurl EXPAT::EXPAT)
