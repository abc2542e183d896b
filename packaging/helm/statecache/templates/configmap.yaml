apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "statecache.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "statecache.labels" (list . dict) | nindent 4 }}
data:
  statecache.toml: |
    {{- include "statecache.plan" . | fromJson | include "statecache.toml" | nindent 4 }}
