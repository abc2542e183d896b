# A project outside statecache. It takes the client from an install, or from the git repository at STATECACHE_URL.
cmake_minimum_required(VERSION 3.25)
project(engine LANGUAGES CXX)

if(STATECACHE_URL)
  include(FetchContent)
  FetchContent_Declare(statecache GIT_REPOSITORY ${STATECACHE_URL} GIT_TAG main)
  FetchContent_MakeAvailable(statecache)
else()
  find_package(statecache 0.1 REQUIRED)  # every later release must do
endif()

add_executable(engine engine.cpp)
target_link_libraries(engine PRIVATE statecache::client)
