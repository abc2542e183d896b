# The alert rules fire when they should, and name metrics that the daemon has.
source tests/suites/packaging/part.sh
install_packages curl jq

# Installing Debian's prometheus would start a server.
promtool=$(command -v promtool) || {
  apt-get update -qq || true
  (cd "$work" && quietly apt-get download prometheus)
  dpkg-deb --extract "$work"/prometheus_*.deb "$work/prometheus"
  promtool=$work/prometheus/usr/bin/promtool
}

expect SUCCESS "$promtool" check rules config/alerts.yml
expect SUCCESS "$promtool" test rules "$here/alerts_test.yml"
while read -r alert; do
  expect "$alert" grep -F "alertname=\"$alert\"" "$here/alerts_test.yml"
  expect "$alert" grep -F "\`$alert\`" docs/operating.md
done < <(sed -n 's/.*- alert: //p' config/alerts.yml)

printf '[namespaces.default]\nquota = "1G"\nwrite = ["user:%s"]\n' "$(id -u)" >"$work/config.toml"
start_daemon "$bin/statecached" --config "$work/config.toml" --metrics-listen 127.0.0.1:0
round_trip "$example" "$work" "$bin/statecache"
address=$("$bin/statecache" status --json | jq -r .metrics_listen)
curl --silent --show-error --fail --noproxy '*' "http://$address/metrics" >"$work/metrics"
"$promtool" check metrics <"$work/metrics"
while read -r series; do
  expect "$series" grep -F "$series" "$work/metrics"
done < <(grep -ohE 'statecache_[a-z0-9_]+(\{[a-z]+="[a-z_]+")?' config/alerts.yml docs/operating.md | grep -vx statecache_ | sort -u)
