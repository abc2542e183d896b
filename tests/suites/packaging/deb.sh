# The .deb installs in a clean root, serves users as the units would have it, and leaves cleanly.
source tests/suites/packaging/part.sh

package=$(./dev package)
make_base
clean=$work/root
mkdir "$clean"
tar -xf "$base_tar" -C "$clean"
cp /etc/hosts /etc/resolv.conf "$clean/etc"
cp -r "$here" "$clean/suite"
cp "$package" "$clean/suite/statecache.deb"
chmod -R a+rX "$clean/suite"

# Its processes and its /proc end with the namespaces.
unshare --mount --pid --fork --kill-child --mount-proc="$clean/proc" \
  chroot "$clean" env -u XDG_RUNTIME_DIR -u XDG_CACHE_HOME -u TMPDIR PATH=/usr/sbin:/usr/bin LC_ALL=C \
  bash -euo pipefail /suite/deb_inside.sh
