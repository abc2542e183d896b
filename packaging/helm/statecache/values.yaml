# docs/kubernetes.md has examples. Secrets are given by name, and must exist in the release's Kubernetes namespace.

image:
  # Required: build the Dockerfile, and push the image to a registry of your own.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Any setting of docs/configuration.md. These win over the ones that `bucket` and `directory` make.
settings:
  capacity: 100 GiB
  log_format: json
  # The probes use this port too. On an IPv6 cluster, use "[::]:9464".
  metrics_listen: 0.0.0.0:9464

# The daemon's namespaces, by name. Without any, each pod that reaches the socket can read and write all of the cache.
#   search:
#     quota: 60G
#     reserved: 20G
#     time_to_live: 7d
#     write: ["secret:search-token"]      # the tokens under that Secret's key "token", or "secret:NAME/KEY"
#     read: ["user:1000", "group:2000"]   # by number, since the daemon's container lacks your names
#     shareWithPeers: false               # the default is true; a bucket shares it either way
tenants: {}

# Share state through an S3 bucket.
bucket:
  # s3://BUCKET/PREFIX
  url: ""
  endpoint: ""
  region: ""
  # A Secret whose key "credentials" is in the format of ~/.aws/credentials. For a role, set serviceAccountName.
  credentialsSecret: ""

# Pull state from the other nodes' daemons, which are found through Valkey.
directory:
  # valkey://HOST[:PORT], or valkeys:// for TLS.
  url: ""
  # In place of url, if that has a password: a Secret whose key "url" holds it.
  urlSecret: ""
  # A Secret whose key "ca.crt" has the authorities of Valkey's certificate, in place of the system's.
  caSecret: ""
  # A Secret whose key "secret" has the fleet's secret. With tenants, its key "token" has the peers' token.
  fleetSecret: ""
  # A Secret with the daemons' "tls.crt" and "tls.key", and their authority's "ca.crt". Without tenants, any
  # certificate of that authority can read and write all of the cache, so use it for nothing else.
  tlsSecret: ""
  # The name in that certificate. It needn't be in DNS.
  tlsName: ""
  # The pods' networks, such as 10.244.0.0/16. A daemon asks peers only there.
  peerNetworks: []

# Directories on each node.
hostPaths:
  # It holds the admin socket too, so no engine may mount it.
  store: /var/lib/statecache
  # Engines mount this one.
  socket: /run/statecache
  # An init container that runs as root gives both to the daemon's user. Turn it off if the node's image does that.
  prepare: true

# The metrics port has no authentication, so only these may reach it. The kubelet's probes pass any policy.
networkPolicy:
  enabled: true
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Who may reach the port of `listen`, besides the other daemons.
  clientsFrom: []

# This needs the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  # Those by which your Prometheus selects PodMonitors.
  labels: {}

# A ConfigMap with the dashboard, for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# No memory limit, since it would also bound the page cache that hits are read from.
resources:
  requests: {cpu: "1", memory: 2Gi}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
nodeSelector: {}
affinity: {}
priorityClassName: ""
serviceAccountName: ""
podLabels: {}
podAnnotations: {}
# How many nodes may be without a daemon during an upgrade.
maxUnavailable: 10%
# Keep it above the setting memory_save_time.
terminationGracePeriodSeconds: 30

# For the daemon's container, as in a pod's spec.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
