statecache_test(eviction
  SOURCES daemon_test.cpp ghost_caches_test.cpp policy_test.cpp simulate_test.cpp
  LIBRARIES statecache_cli statecache_cli_harness statecache_eviction)
