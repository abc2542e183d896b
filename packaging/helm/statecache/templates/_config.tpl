{{/*
What the values mean for the daemon, as JSON:
  settings, namespaces: the config file's content
  secrets: each NAME/KEY that the file names. It is mounted as secrets/NAME/KEY beside the file.
  ports: the container's ports by name
*/}}
{{- define "statecache.plan" -}}
{{- include "statecache.check" . -}}
{{- $settings := dict -}}
{{- $files := dict -}}
{{- $secrets := list -}}

{{- $bucket := .Values.bucket -}}
{{- if $bucket.url -}}
  {{- $settings = dict "s3_url" $bucket.url "s3_endpoint" $bucket.endpoint -}}
  {{- with $bucket.region }}{{ $_ := set $settings "s3_region" . }}{{ end -}}
  {{- with $bucket.credentialsSecret }}{{ $_ := set $files "s3_credentials_file" (print . "/credentials") }}{{ end -}}
{{- end -}}

{{- $directory := .Values.directory -}}
{{- if or $directory.url $directory.urlSecret -}}
  {{- with $directory.url }}{{ $_ := set $settings "directory" . }}{{ end -}}
  {{- with $directory.caSecret }}{{ $_ := set $files "directory_ca" (print . "/ca.crt") }}{{ end -}}
  {{- $_ := set $files "directory_secret_file" (print $directory.fleetSecret "/secret") -}}
  {{- $_ = set $files "tls_certificate" (print $directory.tlsSecret "/tls.crt") -}}
  {{- $_ = set $files "tls_key" (print $directory.tlsSecret "/tls.key") -}}
  {{- $_ = set $files "tls_client_ca" (print $directory.tlsSecret "/ca.crt") -}}
  {{- $_ = set $files "peer_ca" (print $directory.tlsSecret "/ca.crt") -}}
  {{- if .Values.tenants }}{{ $_ = set $files "peer_token_file" (print $directory.fleetSecret "/token") }}{{ end -}}
  {{- $_ = set $settings "listen" "0.0.0.0:7411" -}}
  {{- $_ = set $settings "peer_tls_name" $directory.tlsName -}}
  {{- $_ = set $settings "peer_networks" $directory.peerNetworks -}}
{{- end -}}

{{- range $key, $file := $files -}}
  {{- $_ := set $settings $key (print "secrets/" $file) -}}
  {{- $secrets = append $secrets $file -}}
{{- end -}}
{{- range $key, $value := .Values.settings }}{{ $_ := set $settings $key $value }}{{ end -}}

{{- $namespaces := dict -}}
{{- range $name, $tenant := .Values.tenants -}}
  {{- $table := omit $tenant "shareWithPeers" -}}
  {{- if and $files.peer_token_file (dig "shareWithPeers" true $tenant) -}}
    {{- $_ := set $table "read" (append ($tenant.read | default list) (print "secret:" $files.peer_token_file)) -}}
  {{- end -}}
  {{- range $right, $given := pick $table "read" "write" -}}
    {{- $grants := list -}}
    {{- range $grant := $given -}}
      {{- if hasPrefix "secret:" $grant -}}
        {{- $file := print (trimPrefix "secret:" $grant) (contains "/" $grant | ternary "" "/token") -}}
        {{- $secrets = append $secrets $file -}}
        {{- $grant = print "token-file:secrets/" $file -}}
      {{- end -}}
      {{- $grants = append $grants $grant -}}
    {{- end -}}
    {{- $_ := set $table $right $grants -}}
  {{- end -}}
  {{- $_ := set $namespaces $name $table -}}
{{- end -}}

{{- $ports := dict -}}
{{- range $name, $key := dict "metrics" "metrics_listen" "data" "listen" -}}
  {{- with get $settings $key | regexFind ":[0-9]+$" }}{{ $_ := set $ports $name (trimPrefix ":" . | atoi) }}{{ end -}}
{{- end -}}

{{- dict "settings" $settings "namespaces" $namespaces "secrets" (uniq $secrets | sortAlpha) "ports" $ports | toJson -}}
{{- end -}}

{{/* A JSON scalar is TOML too, apart from a few characters that JSON leaves bare, and TOML or YAML doesn't take. */}}
{{- define "statecache.scalar" -}}
{{- $text := toJson . -}}
{{- range concat (untilStep 0x7f 0xa0 1) (list 0xfeff 0xfffe 0xffff) -}}
  {{- $text = replace (printf "%c" .) (printf "\\u%04x" .) $text -}}
{{- end -}}
{{- $text -}}
{{- end -}}

{{/* Each item of a list gets a line, since the daemon limits a line's length. */}}
{{- define "statecache.table" -}}
{{- range $key, $value := . }}
{{- if kindIs "slice" $value }}
{{ $key }} = [
{{- range $value }}
  {{ include "statecache.scalar" . }},
{{- end }}
]
{{- else }}
{{ $key }} = {{ include "statecache.scalar" $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The config file of a plan. */}}
{{- define "statecache.toml" -}}
{{- include "statecache.table" .settings | trim }}
{{- range $name, $table := .namespaces }}

[namespaces.{{ include "statecache.scalar" $name }}]
{{- include "statecache.table" $table }}
{{- end }}
{{- end -}}
