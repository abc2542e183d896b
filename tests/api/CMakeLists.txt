# What each release promised, in a folder of its own, and the tests that hold later versions to it.
set(sources names_test.cpp)
if(TARGET statecache_shared)
  list(APPEND sources library_test.cpp)
endif()
statecache_test(api SOURCES ${sources} LIBRARIES statecache_test_support nlohmann_json::nlohmann_json)
target_compile_definitions(api_test PRIVATE STATECACHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_dependencies(api_test statecache statecache-llama)

if(NOT TARGET statecache_shared)
  add_test(NAME api.Library COMMAND ${CMAKE_COMMAND} -E echo "skipped: the shared library needs STATECACHE_INSTALL")
  set_tests_properties(api.Library PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
  return()
endif()

# Each is built as an engine is: from the public headers and the shared library alone.
set(programs ${PROJECT_BINARY_DIR}/tests/api)
file(GLOB releases CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} v[0-9]*)
foreach(release IN LISTS releases)
  file(GLOB parts CONFIGURE_DEPENDS ${release}/*.cpp)
  add_executable(api_${release} ${parts})
  target_include_directories(api_${release} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(api_${release} PRIVATE statecache_shared)
  # A later compiler's warning mustn't fail a program that stands for users' own.
  target_compile_options(api_${release} PRIVATE -O0 -Wno-error)
  set_target_properties(api_${release} PROPERTIES OUTPUT_NAME ${release} RUNTIME_OUTPUT_DIRECTORY ${programs})
  add_dependencies(api_test api_${release})
endforeach()
target_compile_definitions(api_test PRIVATE
  STATECACHE_API_PROGRAMS="${programs}" STATECACHE_LIBRARY="$<TARGET_FILE:statecache_shared>" STATECACHE_NM="${CMAKE_NM}"
  STATECACHE_CLIENT_HEADER="${PROJECT_SOURCE_DIR}/include/statecache/client.h")
