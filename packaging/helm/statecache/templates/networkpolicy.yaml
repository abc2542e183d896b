{{- if .Values.networkPolicy.enabled -}}
{{- $plan := include "statecache.plan" . | fromJson -}}
{{- $clients := .Values.networkPolicy.clientsFrom | default list -}}
{{- $daemons := dict "podSelector" (dict "matchLabels" (include "statecache.selector" . | fromYaml)) -}}
{{- $rules := list -}}
{{- /* A rule with an empty "from" would let everyone in. */ -}}
{{- with .Values.networkPolicy.metricsFrom -}}
  {{- $rules = append $rules (dict "from" . "ports" (list (dict "port" $plan.ports.metrics))) -}}
{{- end -}}
{{- with $plan.ports.data -}}
  {{- $rules = append $rules (dict "from" (prepend $clients $daemons) "ports" (list (dict "port" .))) -}}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "statecache.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "statecache.labels" (list . dict) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "statecache.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{- toYaml $rules | nindent 4 }}
{{- end }}
