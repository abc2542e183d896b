# Prometheus alert rules. They expect the daemons in a scrape job named "statecache".
groups:
  - name: statecache
    rules:
      - alert: StatecacheDown
        expr: up{job="statecache"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon doesn't answer, so engines compute every prompt again. See its log.

      - alert: StatecacheNotWritable
        expr: statecache_writable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A disk error stops puts. `statecache status` gives the cause.

      - alert: StatecacheDirectoryFailed
        expr: statecache_directory_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: One of the store's disks is full, stalled or gone. `statecache status` names it.

      - alert: StatecacheDiskBelowFloor
        expr: statecache_disk_free_bytes < statecache_min_free_bytes / 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Something else is filling the store's disk, and puts are refused.

      - alert: StatecacheDamagedFiles
        expr: increase(statecache_damaged_files_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Stored files were damaged or missing. Check the disk, and run `statecache verify`.

      - alert: StatecacheNonFinitePuts
        expr: increase(statecache_non_finite_puts_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: An engine stored NaN or infinity. `statecache clients` names it.

      - alert: StatecachePutsRefused
        expr: rate(statecache_refused_puts_total[10m]) > 0.1 * rate(statecache_puts_total[10m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Many puts find no room. Raise the capacity, or remove pins.

      - alert: StatecacheEvictsWhatIsWanted
        expr: >-
          sum without (reason) (rate(statecache_misses_total{reason="evicted"}[30m]))
          + sum without (reason) (rate(statecache_short_hits_total{reason="evicted"}[30m]))
          > 0.2 * rate(statecache_lookups_total[30m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the lookups stop at evicted state. Raise the capacity.

      - alert: StatecacheSlowLookups
        expr: histogram_quantile(0.99, rate(statecache_call_duration_seconds_bucket{call="lookup"}[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One lookup in a hundred takes over 250 ms.

      - alert: StatecacheConnectionsRefused
        expr: increase(statecache_refused_connections_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Engines were turned away at max_connections.

      - alert: StatecacheLeftDraining
        expr: statecache_draining == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Puts have been stopped for an hour. `statecache resume` takes them again.

      - alert: StatecacheReloadFailed
        expr: increase(statecache_failed_reloads_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A reload kept the old settings, and a restart would fail. Run `statecached --check-config`.

      - alert: StatecacheDirectoryFailing
        expr: statecache_directory_paused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Peers can't find this daemon's state. `statecache status` gives the cause.

      - alert: StatecacheBucketFailing
        expr: statecache_s3_paused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No state is shared, and no clear gets through. `statecache status` gives the cause.
