{{- $plan := include "statecache.plan" . | fromJson -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "statecache.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "statecache.labels" (list . dict) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "statecache.selector" . | nindent 6 }}
  # Two daemons can't share a node's store, so the old one ends before the new one starts.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {{- include "statecache.labels" (list . .Values.podLabels) | nindent 8 }}
      # The checksum makes a changed config replace the pods.
      {{- $checksum := dict "checksum/config" (include "statecache.toml" $plan | sha256sum) }}
      annotations: {{- merge $checksum (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service called statecache would otherwise add STATECACHE_ variables.
      enableServiceLinks: false
      {{- range $key := list "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "serviceAccountName" "terminationGracePeriodSeconds" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001 # for the config and the Secrets
        supplementalGroups: [10002]
        seccompProfile: {type: RuntimeDefault}
      {{- if .Values.hostPaths.prepare }}
      initContainers:
        # The kubelet makes a node's directories for root.
        - name: directories
          image: {{ include "statecache.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            - |
              install -d -m 0700 -o 10001 -g 10001 /var/lib/statecache
              install -d -m 2755 -o 10001 -g 10002 /run/statecache
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/statecache}
            - {name: socket, mountPath: /run/statecache}
      {{- end }}
      containers:
        - name: statecached
          image: {{ include "statecache.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- $env := list }}
          {{- /* The image sets these by variables, which override the file. Kubernetes reads "$$" as "$". */}}
          {{- range $key, $value := pick $plan.settings "data_dir" "socket" "socket_mode" "admin_socket" }}
          {{- $env = append $env (dict "name" (print "STATECACHE_" (upper $key)) "value" (join "\n" $value | replace "$" "$$")) }}
          {{- end }}
          {{- with .Values.directory.urlSecret }}
          {{- $env = append $env (dict "name" "STATECACHE_DIRECTORY" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "url"))) }}
          {{- end }}
          {{- with concat $env (.Values.extraEnv | default list) }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            {{- range $name, $port := $plan.ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          # Neither depends on the bucket or the directory: without them, the daemon still serves what it has.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          # So that `kubectl describe pod` shows a setting that the daemon refused.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/statecache}
            - {name: socket, mountPath: /run/statecache}
            - {name: config, mountPath: /etc/statecache, readOnly: true}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: store
          hostPath: {path: {{ quote .Values.hostPaths.store }}, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: {{ quote .Values.hostPaths.socket }}, type: DirectoryOrCreate}
        - name: config
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: {{ include "statecache.name" . }}}
              {{- range $plan.secrets }}
              - secret:
                  name: {{ dir . | quote }}
                  items: [{key: {{ base . | quote }}, path: {{ print "secrets/" . | quote }}}]
              {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
