{{- define "statecache.name" -}}
{{- contains "statecache" .Release.Name | ternary .Release.Name (print .Release.Name "-statecache") -}}
{{- end -}}

{{- define "statecache.selector" -}}
app.kubernetes.io/name: statecache
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{/* Takes the root and the user's labels. The chart's own win, since selectors depend on them. */}}
{{- define "statecache.labels" -}}
{{- $root := first . -}}
{{- $own := include "statecache.selector" $root | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- merge $own (last . | default dict) | toYaml -}}
{{- end -}}

{{- define "statecache.image" -}}
{{- $repository := required "image.repository is required: build the Dockerfile, and push the image" .Values.image.repository -}}
{{- print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote -}}
{{- end -}}
