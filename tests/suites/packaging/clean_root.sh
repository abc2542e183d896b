# The README's commands work on a system that has nothing but Debian's base, and each install gets a hit. It takes HEAD.
source tests/suites/packaging/part.sh
install_packages git
make_base

clean=$work/root
mkdir -p "$clean"/{ccache,usr/local/share}
tar -xf "$base_tar" -C "$clean"
git clone --quiet "$root" "$clean/src"
# What this machine needs to reach its package mirrors.
cp /etc/hosts /etc/resolv.conf "$clean/etc"
[[ ! -d /usr/local/share/ca-certificates ]] || cp -r /usr/local/share/ca-certificates "$clean/usr/local/share"

# Its processes and its mounts end with the namespaces. This machine's ccache spares it most of the compiling.
# shellcheck disable=SC2016  # the inner shell expands them
unshare --mount --pid --fork --kill-child --mount-proc="$clean/proc" bash -euc '
  mount --bind "$2" "$1/ccache"
  mount -t tmpfs tmpfs "$1/dev/shm"
  mount -t devpts -o ptmxmode=666 devpts "$1/dev/pts"
  exec chroot "$1" env -u XDG_RUNTIME_DIR -u XDG_CACHE_HOME -u TMPDIR HOME=/root PATH=/usr/sbin:/usr/bin \
    CCACHE_DIR=/ccache STATECACHE_WERROR="$3" bash -euo pipefail /src/tests/suites/packaging/clean_root_inside.sh
' - "$clean" "$(ccache --get-config cache_dir)" "$(sed -n 's/^STATECACHE_WERROR:BOOL=//p' build/release/CMakeCache.txt)"
