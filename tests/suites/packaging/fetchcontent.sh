# A project takes the client by FetchContent, and needs none of the daemon's dependencies.
source tests/suites/packaging/part.sh
install_packages git

# The working tree as it is, committed or not.
mkdir "$work/origin"
tar -c --exclude=./build --exclude='./.*' . | tar -x --no-same-owner -C "$work/origin"
git=(git -C "$work/origin" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false)
quietly "${git[@]}" init --initial-branch=main
quietly "${git[@]}" add --all
quietly "${git[@]}" commit --no-verify --message=test

# Asking for a package that is disabled fails the configuration.
absent=()
for package in Boost CLI11 GTest RocksDB spdlog; do
  absent+=("-DCMAKE_DISABLE_FIND_PACKAGE_$package=ON")
done
export CCACHE_BASEDIR=$work
quietly cmake -S "$here/engine" -B "$work/engine" -G Ninja -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
  -DSTATECACHE_URL="file://$work/origin" "${absent[@]}"
quietly cmake --build "$work/engine" --parallel "$jobs"
ninja -C "$work/engine" -t commands CMakeFiles/engine.dir/engine.cpp.o >"$work/command"
expect statecache-src/include cat "$work/command"
! grep -F statecache-src/lib "$work/command" || fail "the project sees statecache's private headers"
quietly cmake --install "$work/engine" --prefix "$work/prefix"
[[ ! -e $work/prefix ]] || fail "statecache installs files with its parent project"

start_daemon "$bin/statecached"
expect "restored 3 tokens" "$work/engine/engine"
