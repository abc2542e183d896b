# The half of deb.sh that runs in the clean root.
# shellcheck source=tests/suites/packaging/checks.sh
source /suite/checks.sh

apt_get() {
  expect "" env DEBIAN_FRONTEND=noninteractive apt-get -y -qq --no-install-recommends "$@"
}
as() {
  setpriv --reuid "$1" --regid "$1" --init-groups --reset-env "${@:2}"
}

apt_get update
apt_get install /suite/statecache.deb
[[ -z $(dpkg --verify statecache) ]] || fail "the files differ from their checksums"
[[ -s /etc/ssl/certs/ca-certificates.crt ]] || fail "the package brings no authorities, so no HTTPS bucket works"
units=/usr/lib/systemd/system
for link in multi-user.target.wants/statecached.service sockets.target.wants/statecached{,-admin}.socket; do
  [[ -e /etc/systemd/system/$link ]] || fail "$link isn't enabled"
done
example=/usr/share/doc/statecache/examples/first-hit
useradd --create-home --groups statecache-clients engine
useradd --create-home stranger

# Any user can run a daemon of their own, with no flags and no XDG variables.
as stranger statecached --log-level warning &
eventually as stranger statecache status
round_trip "$example" /home/stranger as stranger statecache
expect "" as stranger statecache shutdown
wait $!

# The service, with the user, directories, environment and sockets that its units ask systemd for.
service=$units/statecached.service
user=$(unit_value $service User)
install -d -o "$user" -g "$user" -m "$(unit_value $service CacheDirectoryMode)" "/var/cache/$(unit_value $service CacheDirectory)"
install -d -o "$user" -g "$user" -m "$(unit_value $service StateDirectoryMode)" "/var/lib/$(unit_value $service StateDirectory)"
install -d -m "$(unit_value $units/statecached.socket DirectoryMode)" /run/statecache
read -ra environment <<<"$(unit_value $service Environment)"
read -ra start <<<"$(unit_value $service ExecStart)"
apt_get install systemd
sockets=("$units/statecached.socket" "$units/statecached-admin.socket")
systemd-socket-activate --listen "$(unit_value "${sockets[0]}" ListenStream)" --listen "$(unit_value "${sockets[1]}" ListenStream)" \
  setpriv --reuid "$user" --regid "$user" --init-groups --no-new-privs --bounding-set -all \
  env "${environment[@]}" "${start[@]}" 2>/tmp/service.log &
for socket in "${sockets[@]}"; do
  path=$(unit_value "$socket" ListenStream)
  eventually test -S "$path"
  chown "$(unit_value "$socket" SocketUser):$(unit_value "$socket" SocketGroup)" "$path"
  chmod "$(unit_value "$socket" SocketMode)" "$path"
done

round_trip "$example" /home/engine as engine statecachectl
expect /var/cache/statecache/store statecachectl status
expect_failure "Permission denied" as engine statecachectl status
expect_failure "Permission denied" as engine ls /var/cache/statecache
expect_failure "Permission denied" as stranger statecachectl lookup \
  --manifest "$example/manifest.json" --tokens "$example/prompt.json"
expect "" statecachectl snapshot /var/lib/statecache/snapshot

# An engine builds with a compiler alone: none of statecache's dependencies has headers here.
apt_get install g++ cmake make pkgconf
for headers in boost cereal fmt nlohmann openssl rocksdb spdlog; do
  [[ ! -e /usr/include/$headers ]] || fail "the root isn't clean: it has $headers"
done
expect "" cmake -S /suite/engine -B /tmp/by-cmake
expect "" cmake --build /tmp/by-cmake
read -ra flags <<<"$(pkg-config --cflags --libs statecache)"
expect "" g++ -std=c++20 /suite/engine/engine.cpp -o /tmp/by-pkg-config "${flags[@]}"
for engine in /tmp/by-cmake/engine /tmp/by-pkg-config; do
  expect "restored 3 tokens" as engine env STATECACHE_ADDRESS=/run/statecache/data.sock "$engine"
done
expect "" statecachectl shutdown
wait $! || fail "the service ended with status $?: $(</tmp/service.log)"

# An upgrade keeps what the operator chose. Only a purge takes the settings and the store, and snapshots stay.
echo 'capacity = "3G"' >>/etc/statecache/statecache.toml
rm /etc/systemd/system/multi-user.target.wants/statecached.service
expect "" dpkg --install /suite/statecache.deb
[[ ! -e /etc/systemd/system/multi-user.target.wants/statecached.service ]] || fail "an upgrade enabled the service"
apt_get remove statecache
expect '"3G"' cat /etc/statecache/statecache.toml
[[ -e /var/cache/statecache/store/FORMAT && ! -e /usr/bin/statecached ]] || fail "removing took the wrong files"
apt_get purge statecache
left=$(find /etc /usr /var/cache -name '*statecache*')
[[ -z $left ]] || fail "a purge left $left"
[[ -e /var/lib/statecache/snapshot/FORMAT ]] || fail "a purge took the snapshot"
