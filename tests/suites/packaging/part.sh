# What every part starts with: a directory of its own, and helpers.
# shellcheck shell=bash disable=SC2034,SC2154  # the parts use these variables, and suite.sh sets root
source scripts/common.sh
source tests/suites/packaging/checks.sh

here=$root/tests/suites/packaging
bin=$root/build/release/bin
example=$root/examples/first-hit
work=$(mktemp -d)

clean_up() {
  local pid
  for pid in $(jobs -p); do
    kill -KILL "$pid" 2>/dev/null || true
    wait "$pid" 2>/dev/null || true
  done
  rm -rf --one-file-system "$work"
}
trap clean_up EXIT

# No default and no variable may lead to someone's real daemon or service manager.
unset NOTIFY_SOCKET "${!STATECACHE_@}"
export XDG_RUNTIME_DIR=$work STATECACHE_JOBS=$jobs

# start_daemon PROGRAM [FLAG...]: on the default sockets, which lie in the part's directory.
start_daemon() {
  "$@" --data-dir "$work/store" --log-level warning &
  eventually "$bin/statecache" status
}

# quietly COMMAND...: shows its output only if it fails.
quietly() {
  "$@" >"$work/quiet.log" 2>&1 || fail "$* said: $(tail -n 40 "$work/quiet.log")"
}

# Sets base_tar to a minimal root of this machine's Debian or Ubuntu release. It is kept for a week.
make_base() {
  # Where the mirror still has them, it gets this machine's compiler and system headers, so that ccache hits there.
  dpkg-query --show --showformat='Package: src:${source:Package}\nPin: version ${Version}\nPin-Priority: 1001\n\n' \
    libc6-dev linux-libc-dev libssl-dev libsystemd-dev libstdc++6 >"$work/pins"
  base_tar=$cache_dir/packaging/base-$(sha256sum <"$work/pins" | cut -c 1-16).tar
  [[ -z $(find "$base_tar" -mtime -7 2>/dev/null) ]] || return 0
  install_packages mmdebstrap
  local file sources=()
  for file in /etc/apt/sources.list /etc/apt/sources.list.d/{debian,ubuntu}.sources; do
    if grep -qsE '^(deb |Types:)' "$file"; then sources+=("$file"); fi
  done
  say "making a clean root"
  quietly mmdebstrap --variant=apt --dpkgopt=force-unsafe-io --setup-hook="upload $work/pins /etc/apt/preferences.d/host" \
    "$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" "$work/base.tar" "${sources[@]}"
  mkdir -p "$cache_dir/packaging"
  find "$cache_dir/packaging" -name 'base*' -mtime +7 -delete
  mv "$work/base.tar" "$base_tar.$$"
  mv "$base_tar.$$" "$base_tar"
}
