statecache_test(admin
  SOURCES commands_test.cpp control_test.cpp explain_test.cpp fixture.cpp operator_test.cpp pages_test.cpp report_test.cpp
  LIBRARIES statecache_cli_harness)
