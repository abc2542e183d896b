{{- if .Values.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "statecache.name" . }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "statecache.labels" (list . .Values.dashboard.labels) | nindent 4 }}
  {{- with .Values.dashboard.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  statecache.json: | {{- .Files.Get "grafana-dashboard.json" | trim | nindent 4 }}
{{- end }}
