# For promtool. Each alert fires for the instance "bad" once its time has come, and never for "good".
rule_files: [../../../config/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="statecache",instance="bad"}', values: 0x120}
      - {series: 'up{job="statecache",instance="good"}', values: 1x120}
    promql_expr_test:
      - expr: &Down 'count by (instance) (ALERTS{alertname="StatecacheDown",alertstate="firing"})'
        eval_time: 3m
        exp_samples: []
      - {expr: *Down, eval_time: 6m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_writable{instance="bad"}', values: 0x120}
      - {series: 'statecache_writable{instance="good"}', values: 0 0 1x118}
    promql_expr_test:
      - expr: &NotWritable 'count by (instance) (ALERTS{alertname="StatecacheNotWritable",alertstate="firing"})'
        eval_time: 3m
        exp_samples: []
      - {expr: *NotWritable, eval_time: 6m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_directory_failed{instance="bad",directory="/one"}', values: 0x120}
      - {series: 'statecache_directory_failed{instance="bad",directory="/two"}', values: 1x120}
      - {series: 'statecache_directory_failed{instance="good",directory="/one"}', values: 1 1 0x118}
    promql_expr_test:
      - expr: &DirectoryFailed 'count by (instance) (ALERTS{alertname="StatecacheDirectoryFailed",alertstate="firing"})'
        eval_time: 3m
        exp_samples: []
      - {expr: *DirectoryFailed, eval_time: 6m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_disk_free_bytes{instance="bad"}', values: 400x120}
      - {series: 'statecache_disk_free_bytes{instance="good"}', values: 900x120}
      - {series: 'statecache_min_free_bytes{instance="bad"}', values: 1000x120}
      - {series: 'statecache_min_free_bytes{instance="good"}', values: 1000x120}
    promql_expr_test:
      - expr: &DiskBelowFloor 'count by (instance) (ALERTS{alertname="StatecacheDiskBelowFloor",alertstate="firing"})'
        eval_time: 8m
        exp_samples: []
      - {expr: *DiskBelowFloor, eval_time: 11m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_damaged_files_total{instance="bad"}', values: 0x10 1x110}
      - {series: 'statecache_damaged_files_total{instance="good"}', values: 5x120}
    promql_expr_test:
      - expr: &DamagedFiles 'count by (instance) (ALERTS{alertname="StatecacheDamagedFiles",alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - {expr: *DamagedFiles, eval_time: 15m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_non_finite_puts_total{instance="bad"}', values: 0x10 1x110}
      - {series: 'statecache_non_finite_puts_total{instance="good"}', values: 5x10 0x110}
    promql_expr_test:
      - expr: &NonFinitePuts 'count by (instance) (ALERTS{alertname="StatecacheNonFinitePuts",alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - {expr: *NonFinitePuts, eval_time: 15m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_refused_puts_total{instance="bad"}', values: 0+20x120}
      - {series: 'statecache_refused_puts_total{instance="good"}', values: 0+5x120}
      - {series: 'statecache_puts_total{instance="bad"}', values: 0+100x120}
      - {series: 'statecache_puts_total{instance="good"}', values: 0+100x120}
    promql_expr_test:
      - expr: &PutsRefused 'count by (instance) (ALERTS{alertname="StatecachePutsRefused",alertstate="firing"})'
        eval_time: 10m
        exp_samples: []
      - {expr: *PutsRefused, eval_time: 20m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_misses_total{reason="evicted",instance="bad"}', values: 0+15x120}
      - {series: 'statecache_misses_total{reason="evicted",instance="good"}', values: 0+5x120}
      - {series: 'statecache_short_hits_total{reason="evicted",instance="bad"}', values: 0+15x120}
      - {series: 'statecache_short_hits_total{reason="evicted",instance="good"}', values: 0+5x120}
      - {series: 'statecache_misses_total{reason="diverged",instance="bad"}', values: 0x120}
      - {series: 'statecache_misses_total{reason="diverged",instance="good"}', values: 0+80x120}
      - {series: 'statecache_lookups_total{instance="bad"}', values: 0+100x120}
      - {series: 'statecache_lookups_total{instance="good"}', values: 0+100x120}
    promql_expr_test:
      - expr: &EvictsWhatIsWanted 'count by (instance) (ALERTS{alertname="StatecacheEvictsWhatIsWanted",alertstate="firing"})'
        eval_time: 20m
        exp_samples: []
      - {expr: *EvictsWhatIsWanted, eval_time: 40m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_call_duration_seconds_bucket{call="lookup",le="0.25",instance="bad"}', values: 0+950x120}
      - {series: 'statecache_call_duration_seconds_bucket{call="lookup",le="0.25",instance="good"}', values: 0+995x120}
      - {series: 'statecache_call_duration_seconds_bucket{call="lookup",le="1",instance="bad"}', values: 0+1000x120}
      - {series: 'statecache_call_duration_seconds_bucket{call="lookup",le="1",instance="good"}', values: 0+1000x120}
      - {series: 'statecache_call_duration_seconds_bucket{call="lookup",le="+Inf",instance="bad"}', values: 0+1000x120}
      - {series: 'statecache_call_duration_seconds_bucket{call="lookup",le="+Inf",instance="good"}', values: 0+1000x120}
    promql_expr_test:
      - expr: &SlowLookups 'count by (instance) (ALERTS{alertname="StatecacheSlowLookups",alertstate="firing"})'
        eval_time: 10m
        exp_samples: []
      - {expr: *SlowLookups, eval_time: 20m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_refused_connections_total{instance="bad"}', values: 0x10 3x110}
      - {series: 'statecache_refused_connections_total{instance="good"}', values: 5x120}
    promql_expr_test:
      - expr: &ConnectionsRefused 'count by (instance) (ALERTS{alertname="StatecacheConnectionsRefused",alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - {expr: *ConnectionsRefused, eval_time: 15m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_draining{instance="bad"}', values: 1x120}
      - {series: 'statecache_draining{instance="good"}', values: 1x30 0x90}
    promql_expr_test:
      - expr: &LeftDraining 'count by (instance) (ALERTS{alertname="StatecacheLeftDraining",alertstate="firing"})'
        eval_time: 50m
        exp_samples: []
      - {expr: *LeftDraining, eval_time: 65m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_failed_reloads_total{instance="bad"}', values: 0x10 1x110}
      - {series: 'statecache_failed_reloads_total{instance="good"}', values: 2x120}
    promql_expr_test:
      - expr: &ReloadFailed 'count by (instance) (ALERTS{alertname="StatecacheReloadFailed",alertstate="firing"})'
        eval_time: 5m
        exp_samples: []
      - {expr: *ReloadFailed, eval_time: 15m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_s3_paused{instance="bad"}', values: 1x30}
      - {series: 'statecache_s3_paused{instance="good"}', values: 1x5 0x25}
    promql_expr_test:
      - expr: &BucketFailing 'count by (instance) (ALERTS{alertname="StatecacheBucketFailing",alertstate="firing"})'
        eval_time: 4m
        exp_samples: []
      - {expr: *BucketFailing, eval_time: 15m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}

  - interval: 1m
    input_series:
      - {series: 'statecache_directory_paused{instance="bad"}', values: 1x30}
      - {series: 'statecache_directory_paused{instance="good"}', values: 1x5 0x25}
    promql_expr_test:
      - expr: &DirectoryFailing 'count by (instance) (ALERTS{alertname="StatecacheDirectoryFailing",alertstate="firing"})'
        eval_time: 4m
        exp_samples: []
      - {expr: *DirectoryFailing, eval_time: 15m, exp_samples: [{labels: '{instance="bad"}', value: 1}]}
