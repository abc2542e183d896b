statecache_test(operate
  SOURCES config_test.cpp cores_test.cpp monitoring_test.cpp sockets_test.cpp
  LIBRARIES statecache_test_support statecache_daemon nlohmann_json::nlohmann_json)
target_compile_definitions(operate_test PRIVATE STATECACHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# The packaging suite builds this outside the tree. Here it is compiled too, so that lint sees it.
add_library(outside_engine OBJECT ${PROJECT_SOURCE_DIR}/tests/suites/packaging/engine/engine.cpp)
target_link_libraries(outside_engine PRIVATE statecache::client)
