{{/* The mistakes that values.schema.json can't find, or can't explain. No message repeats what may be a secret. */}}
{{- define "statecache.check" -}}

{{- $settings := .Values.settings -}}
{{- range $key, $value := $settings -}}
  {{- if not (regexMatch "^[a-z][a-z0-9_]*$" $key) -}}
    {{- fail (printf "settings: write the key %q in lower case, with underscores" $key) -}}
  {{- end -}}
  {{- if eq $key "namespaces" }}{{ fail "settings.namespaces: set namespaces under tenants" }}{{ end -}}
{{- end -}}
{{- $anyAddress := `(0\.0\.0\.0|\[::\]):[1-9][0-9]{3,4}` -}}
{{- if not (regexMatch (printf "^%s$" $anyAddress) $settings.metrics_listen) -}}
  {{- fail "settings.metrics_listen: the probes need 0.0.0.0:PORT or [::]:PORT, with a port from 1024" -}}
{{- end -}}
{{- if not (regexMatch (printf "^(off|%s)$" $anyAddress) ($settings.listen | default "off")) -}}
  {{- fail "settings.listen: expected off, or 0.0.0.0:PORT or [::]:PORT with a port from 1024" -}}
{{- end -}}
{{- if and (ne (toString ($settings.memory_capacity | default "off")) "off") (not $settings.memory_dir) -}}
  {{- fail "settings.memory_capacity needs settings.memory_dir on a tmpfs from extraVolumes, since a container's /dev/shm is small" -}}
{{- end -}}
{{- range $name, $url := dict "directory.url" .Values.directory.url "settings.directory" $settings.directory -}}
  {{- if contains "@" (toString $url) -}}
    {{- fail (print $name " has a password, which a ConfigMap would show; use directory.urlSecret") -}}
  {{- end -}}
{{- end -}}
{{- range $name, $url := dict "bucket.endpoint" .Values.bucket.endpoint "settings.s3_endpoint" $settings.s3_endpoint "settings.s3_proxy" $settings.s3_proxy -}}
  {{- if contains "@" (toString $url) }}{{ fail (print $name " has a password, which a ConfigMap would show") }}{{ end -}}
{{- end -}}
{{- range .Values.extraEnv -}}
  {{- $isKey := has .name (list "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN") -}}
  {{- if and .value (or $isKey (regexMatch "://[^/]*@" (toString .value))) -}}
    {{- fail (printf "extraEnv: %s is a secret, which the DaemonSet would show; use valueFrom.secretKeyRef" .name) -}}
  {{- end -}}
{{- end -}}

{{- $grant := `^((user|group):[0-9]+|secret:[a-z0-9]([-.a-z0-9]*[a-z0-9])?(/[-\w][-.\w]*)?|token-file:/.+)$` -}}
{{- range $name, $tenant := .Values.tenants -}}
  {{- if not (or $tenant.read $tenant.write) -}}
    {{- fail (printf "tenants.%s needs write or read, or else nobody can use it" $name) -}}
  {{- end -}}
  {{- range $right, $items := pick $tenant "read" "write" -}}
    {{- range $index, $item := $items -}}
      {{- if not (regexMatch $grant $item) -}}
        {{- fail (printf "tenants.%s.%s[%d]: expected secret:NAME, secret:NAME/KEY, user:NUMBER, group:NUMBER or token-file:/PATH" $name $right $index) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $bucket := .Values.bucket -}}
{{- if values $bucket | compact -}}
  {{- range list "url" "endpoint" -}}
    {{- if not (get $bucket .) }}{{ fail (print "a bucket needs bucket." .) }}{{ end -}}
  {{- end -}}
  {{- if not (or $bucket.credentialsSecret .Values.serviceAccountName .Values.extraEnv $settings.s3_instance_role $settings.s3_credentials_file) -}}
    {{- fail "a bucket needs bucket.credentialsSecret, or a role from serviceAccountName or settings.s3_instance_role" -}}
  {{- end -}}
{{- end -}}

{{- $directory := .Values.directory -}}
{{- if values $directory | compact -}}
  {{- if eq (empty $directory.url) (empty $directory.urlSecret) -}}
    {{- fail "a directory needs exactly one of directory.url and directory.urlSecret" -}}
  {{- end -}}
  {{- range list "fleetSecret" "tlsSecret" "tlsName" "peerNetworks" -}}
    {{- if not (get $directory .) }}{{ fail (print "a directory needs directory." .) }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- $paths := .Values.hostPaths -}}
{{- if hasPrefix (print (clean $paths.socket | trimSuffix "/") "/") (print (clean $paths.store) "/") -}}
  {{- fail "hostPaths.store must lie outside hostPaths.socket, which engines mount" -}}
{{- end -}}
{{- range $name, $path := pick $paths "store" "socket" -}}
  {{- if and $paths.prepare (not (contains "statecache" (clean $path | base))) -}}
    {{- fail (printf "hostPaths.%s gets a new owner and mode on each node, so its last part must contain \"statecache\"" $name) -}}
  {{- end -}}
{{- end -}}

{{- end -}}
