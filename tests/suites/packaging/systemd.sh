# The units verify, and the daemon does what they count on. The parts of systemd run here without its manager.
source tests/suites/packaging/part.sh
install_packages systemd socat strace curl man-db

quietly cmake --install build/release --prefix "$work/prefix"
units=$work/prefix/lib/systemd/system
service=$units/statecached.service
# It warns of an unknown key, and still succeeds.
said=$(MANPATH=$work/prefix/share/man systemd-analyze verify "$units"/* 2>&1) || fail "$said"
[[ $said != *statecache* ]] || fail "$said"
said=$(systemd-analyze security --offline=true --threshold=20 "$service") || fail "$said"
say "$(tail -n 1 <<<"$said")"

# unit_command KEY: that command of the unit, with its files in the part's directory.
unit_command() {
  unit_value "$service" "$1" | sed -E "s# /(etc|run)/statecache/# $work/#g"
}
read -ra start <<<"$(unit_command ExecStart)"
read -ra reload <<<"$(unit_command ExecReload)"
cp config/statecache.toml "$work"
notified() {
  [[ $(grep -oF "$1" "$work/notices" | wc -l) -ge ${2:-1} ]]
}
socat -u "UNIX-RECV:$work/notify" "CREATE:$work/notices" &
eventually test -S "$work/notify"

# The daemon's own paths differ from these, so it can only tell the sockets by their names.
names=$(unit_value "$units/statecached-admin.socket" FileDescriptorName)
names+=:$(unit_value "$units/statecached.socket" FileDescriptorName):metrics
strace --daemonize --follow-forks --quiet=all --output="$work/calls" \
  systemd-socket-activate --listen "$work/admin.sock" --listen "$work/data.sock" --listen "$work/http.sock" \
  --fdname "$names" -E NOTIFY_SOCKET="$work/notify" -E WATCHDOG_USEC=400000 \
  -E XDG_CACHE_HOME="$work" -E XDG_RUNTIME_DIR="$work" "${start[@]}" 2>"$work/log" &
daemon=$!
eventually test -S "$work/http.sock"
[[ ! -e $work/statecache && ! -s $work/notices ]] || fail "the daemon started before its first connection"

# The connection that starts it is served.
cli=("$bin/statecache" --connect "$work/data.sock" --admin-socket "$work/admin.sock" --timeout 60s)
round_trip "$example" "$work" "${cli[@]}"
eventually notified READY=1
eventually notified WATCHDOG=1 3
expect ready curl --silent --fail --unix-socket "$work/http.sock" http://localhost/readyz
[[ ! -e $work/statecache/data.sock && ! -e $work/statecache/admin.sock ]] || fail "it opened sockets of its own"

echo 'capacity = "3G"' >"$work/statecache.toml"
expect capacity "${reload[@]}"
echo 'capcity = "4G"' >"$work/statecache.toml"
expect_failure "old settings are kept" "${reload[@]}"
expect "$((3 << 30))" "${cli[@]}" status --json

for command in flush verify "snapshot $work/snapshot" "clear --all"; do
  expect '"ok":true' socat -t 60 - "UNIX-CONNECT:$work/admin.sock" <<<"$command"
done
kill -TERM "$daemon"
wait "$daemon" || fail "the daemon ended with status $?: $(<"$work/log")"
eventually notified STOPPING=1
[[ -S $work/data.sock && -S $work/admin.sock ]] || fail "it removed the service manager's sockets"

# system_calls NAME...: those calls, with groups such as @io-event spelt out.
system_calls() {
  local name members
  for name in "$@"; do
    if [[ $name == @* ]]; then
      mapfile -t members < <(systemd-analyze syscall-filter "$name" | sed -n 's/^ \+\([@a-z_]\)/\1/p')
      system_calls "${members[@]}"
    else
      echo "$name"
    fi
  done
}
# Each line adds to the filter, or with ~ takes from it.
: >"$work/allowed"
while read -r line; do
  read -ra names <<<"${line#\~}"
  if [[ $line == \~* ]]; then
    comm -23 "$work/allowed" <(system_calls "${names[@]}" | sort -u)
  else
    sort -u "$work/allowed" <(system_calls "${names[@]}")
  fi >"$work/next"
  mv "$work/next" "$work/allowed"
done < <(unit_value "$service" SystemCallFilter)
sed -n '/execve(.*statecached", /,$p' "$work/calls" | tail -n +2 | sed -nE 's/^[0-9]+ +(\w+)\(.*/\1/p' >"$work/used"
expect syncfs cat "$work/used"
# Only a TCP connection uses sendfile.
blocked=$(comm -23 <({ cat "$work/used" && echo sendfile; } | sort -u) "$work/allowed")
[[ -z $blocked ]] || fail "the unit's filter blocks calls that the daemon makes: $blocked"
