# ./dev wheel, and what its suite shares with it.
# shellcheck shell=bash disable=SC2154  # common.sh sets root and jobs

release_setting() {
  sed -n "s/^$1:[A-Z]*=//p" "$root/build/release/CMakeCache.txt"
}

# Makes pip's builds compile as build/release does, so that ccache has their objects. Even the compiler's
# name counts, and scikit-build-core would say g++ where CMake says c++.
share_release_objects() {
  configure_bindings
  CXX=$(release_setting CMAKE_CXX_COMPILER)
  SKBUILD_CMAKE_DEFINE=STATECACHE_WERROR=$(release_setting STATECACHE_WERROR)
  export CXX SKBUILD_CMAKE_DEFINE CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_BUILD_PARALLEL_LEVEL=$jobs
}

# Leaves one wheel in build/wheel, and prints its path.
build_wheel() (
  share_release_objects
  say "building the wheel"
  rm -rf "$root/build/wheel"
  pip wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation \
    --wheel-dir "$root/build/wheel" "$root" >&2 || exit
  echo "$root"/build/wheel/*.whl
)

# build_abi3_wheel DIRECTORY: builds the one for Python 3.12 and later there, and prints its path. It needs conda.sh.
build_abi3_wheel() (
  share_release_objects
  use_conda_python 3.12
  say "building the wheel for Python 3.12 and later"
  python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$1" "$root" >&2 || exit
  echo "$1"/statecache-*-abi3-*.whl
)
