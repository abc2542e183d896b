statecache_test(tenants
  SOURCES access_test.cpp config_test.cpp isolation_test.cpp
  LIBRARIES statecache_cli_harness statecache_daemon)
