{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "statecache.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "statecache.labels" (list . .Values.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "statecache.selector" . | nindent 6 }}
  # The alert rules expect the job "statecache".
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        # The daemon's label "namespace" is the tenant, so the one that the operator adds needs another name.
        # honorLabels wouldn't do: a Prometheus may override it, and series without a tenant would get the pod's.
        - {action: replace, sourceLabels: [__meta_kubernetes_namespace], targetLabel: kubernetes_namespace}
        - {action: labeldrop, regex: namespace}
        # The store belongs to the node, and outlives the pod and its address.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
