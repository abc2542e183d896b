# One statecached on each node, a bucket that they share, and an engine that mounts its node's socket.
#
# Build the Dockerfile, push the image and name it below. Set s3_url, s3_endpoint and s3_region, and make the bucket.
#   kubectl create secret generic statecache-s3 --from-file=credentials=FILE   # in the format of ~/.aws/credentials
#   kubectl apply -f kubernetes.yaml
#
# The pods mount directories of the node, so their Kubernetes namespace needs the "privileged" Pod Security level.
# Any pod that mounts the socket's directory and joins group 10002 can read and write all of the cache. For engines
# that don't trust each other, add namespaces and tokens: see docs/security.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: statecache
data:
  # The image sets the store's and the sockets' paths. After a change: kubectl rollout restart daemonset/statecache
  statecache.toml: |
    capacity = "100 GiB"
    log_format = "json"
    metrics_listen = "0.0.0.0:9464"

    s3_url = "s3://my-bucket/statecache"
    s3_endpoint = "https://s3.example.com"
    s3_region = "us-east-1"
    # It is read again at each poll, so a changed Secret needs no restart.
    s3_credentials_file = "/etc/statecache-s3/credentials"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: statecache
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: statecache}
  # Two daemons can't share a node's store, so the old one ends before the new one starts.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: statecache}
    spec:
      automountServiceAccountToken: false
      # A Service called statecache would otherwise add STATECACHE_ variables.
      enableServiceLinks: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001 # for the Secret
        supplementalGroups: [10002]
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a node's directories for root. Drop this where the node's image prepares them.
        - name: directories
          image: registry.example.com/statecache:latest
          command:
            - sh
            - -ec
            - |
              install -d -m 0700 -o 10001 -g 10001 /var/lib/statecache
              install -d -m 2755 -o 10001 -g 10002 /run/statecache
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/statecache}
            - {name: socket, mountPath: /run/statecache}
      containers:
        - name: statecached
          image: registry.example.com/statecache:latest
          ports:
            - {name: metrics, containerPort: 9464}
          # Neither depends on the bucket: without it, the daemon still serves what it has.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          # No memory limit, since it would also bound the page cache that hits are read from.
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/statecache}
            - {name: socket, mountPath: /run/statecache}
            - {name: config, mountPath: /etc/statecache, readOnly: true}
            - {name: s3, mountPath: /etc/statecache-s3, readOnly: true}
      volumes:
        # It holds the admin socket too, so no engine mounts it.
        - name: store
          hostPath: {path: /var/lib/statecache, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/statecache, type: DirectoryOrCreate}
        - name: config
          configMap: {name: statecache}
        - name: s3
          secret: {secretName: statecache-s3, defaultMode: 0440}
---
# The metrics port has no authentication. The kubelet's probes pass any policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: statecache
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: statecache}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: metrics}
---
# This stands in for an engine: run `statecache lookup` or `statecache put` in it with kubectl exec.
# For your own, keep supplementalGroups, env, volumeMounts and volumes.
apiVersion: v1
kind: Pod
metadata:
  name: example-engine
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    supplementalGroups: [10002]
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: engine
      image: registry.example.com/statecache:latest
      command: [sleep, infinity]
      env:
        - {name: STATECACHE_ADDRESS, value: /run/statecache/data.sock}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        # The directory, because a daemon that restarts makes a new socket.
        - {name: socket, mountPath: /run/statecache, readOnly: true}
  volumes:
    - name: socket
      hostPath: {path: /run/statecache, type: DirectoryOrCreate}
