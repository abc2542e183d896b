# the last release's own client library, Python package and CLI, against today's daemon (needs the git history)
# shellcheck disable=SC2154  # common.sh sets root, jobs and cache_dir
release=ca417cc
old=$cache_dir/releases/$release
build release "${programs[@]}"
use_python_tools

if [[ ! -e $old/.complete ]]; then
  say "building $release"
  mkdir -p "$old"
  git archive "$release" | tar -x -C "$old"
  cmake -S "$old" -B "$old/build" -G Ninja --log-level=WARNING "-DSTATECACHE_PYTHON=$(command -v python)" >/dev/null
  ninja -C "$old/build" -j "$jobs" bin/statecache api_v1 _native >&2
  cp -r "$old/python/statecache" "$old/build/python"
  touch "$old/.complete"
fi

work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$work"' EXIT
# Its package starts the daemon in its own bin folder.
cp -r "$old/build/python/statecache" "$work"
mkdir "$work/statecache/bin"
ln -st "$work/statecache/bin" "$root/build/release/bin/statecached" "$old/build/bin/statecache"
unset "${!STATECACHE_@}"
export XDG_RUNTIME_DIR=$work PYTHONPATH=$work PATH=$work/statecache/bin:$PATH
source tests/suites/packaging/checks.sh

statecached --data-dir "$work/store" --capacity 256M --log-level warning &
eventually statecache status
expect "all checks held" "$old/build/tests/api/v1" "$work"/statecache/{data,admin}.sock
round_trip "$old/examples/first-hit" "$work" statecache
for command in status stats list clients config verify flush "clear --all" shutdown; do
  # shellcheck disable=SC2086  # a command may have a flag
  expect "" statecache $command
done
wait $!

use_torch
cd "$old" || exit
# Today's daemon has more commands than that package, and CHANGELOG.md ends UTF-16 without a byte order mark.
sed -i '/assert all(hasattr(admin, command/d' tests/suites/python/test_daemon.py
python -m pytest -p no:cacheprovider tests/suites/python -k 'not without-bom' "$@"
