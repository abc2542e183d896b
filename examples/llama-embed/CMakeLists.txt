cmake_minimum_required(VERSION 3.25)
project(llama-embed LANGUAGES CXX)

find_package(statecache REQUIRED)
find_package(llama REQUIRED)

add_executable(llama-embed main.cpp)
target_link_libraries(llama-embed PRIVATE statecache::client llama)
