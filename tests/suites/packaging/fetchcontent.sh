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
configure_engine() {
  quietly cmake -S "$here/engine" -B "$1" -G Ninja -DSTATECACHE_URL="file://$work/origin" "${absent[@]}" \
    -DFETCHCONTENT_BASE_DIR="$work/fetched" "${as_release[@]}"
}
# With the flags of build/release, and in that place within the fetched sources, the client comes from ccache.
mapfile -t as_release < <(sed -nE \
  's/^(CMAKE_BUILD_TYPE|CMAKE_CXX_FLAGS_RELEASE|CMAKE_CXX_COMPILER_LAUNCHER|STATECACHE_WERROR):/-D&/p' build/release/CMakeCache.txt)
export CCACHE_BASEDIR=$work/fetched/statecache-src
engine=$CCACHE_BASEDIR/build/release
configure_engine "$work/first" # this one clones
configure_engine "$engine"
quietly cmake --build "$engine" --parallel "$jobs"
ninja -C "$engine" -t commands CMakeFiles/engine.dir/engine.cpp.o >"$work/command"
expect statecache-src/include cat "$work/command"
! grep -F statecache-src/lib "$work/command" || fail "the project sees statecache's private headers"
quietly cmake --install "$engine" --prefix "$work/prefix"
[[ ! -e $work/prefix ]] || fail "statecache installs files with its parent project"

start_daemon "$bin/statecached"
expect "restored 3 tokens" "$engine/engine"
