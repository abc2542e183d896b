statecache_test(admin
  SOURCES commands_test.cpp explain_test.cpp fixture.cpp operator_test.cpp pages_test.cpp
  LIBRARIES statecache_cli_harness)
