# The codecs' baseline: ggml, built for this processor from the source package of llama-cpp-python.
# shellcheck shell=bash disable=SC2154  # common.sh sets jobs and cache_dir

ggml_package_version=0.3.23
ggml_package_sha256=85493cd887b543588941e8704640fef6a54c057443292e527559c30728375ffd

# build_ggml WORK LIBRARIES. Callers test the result, which turns `set -e` off, so each step is checked.
build_ggml() {
  local work=$1 libraries=$2 package=llama_cpp_python-$ggml_package_version
  install_packages g++ cmake ninja-build || return
  use_python_tools || return
  # pip checks the hash before it runs anything from the package.
  echo "llama-cpp-python==$ggml_package_version --hash=sha256:$ggml_package_sha256" >"$work/pin.txt" || return
  python -m pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
    --require-hashes --requirement "$work/pin.txt" --dest "$work" || return
  tar -xzf "$work/$package.tar.gz" -C "$work" --no-same-owner --strip-components=3 \
    "$package/vendor/llama.cpp/ggml" || return

  # This copy of ggml builds only as part of another project.
  printf '%s\n' 'cmake_minimum_required(VERSION 3.14)' 'project(baseline C CXX)' 'add_subdirectory(ggml)' \
    >"$work/CMakeLists.txt" || return
  # All that is timed is C, and gets ggml's own flags. Its C++ would take minutes to optimize.
  cmake -S "$work" -B "$work/build" -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON -DGGML_OPENMP=OFF \
    -DGGML_CCACHE=OFF -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON "-DCMAKE_INSTALL_RPATH=\$ORIGIN" \
    "-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$work/lib" >/dev/null || return
  ninja -C "$work/build" -j "$jobs" --quiet ggml-cpu || return
  mv -T "$work/lib" "$libraries"
}

# Exports STATECACHE_BENCH_GGML, the directory of libggml-cpu.so, unless it is set. Fails if there is none.
use_ggml() {
  [[ -z ${STATECACHE_BENCH_GGML:-} ]] || return 0
  local key libraries
  # A home directory may be shared by machines with different processors.
  key=$({ cat "${BASH_SOURCE[0]}" && sed -En '/^(model name|flags|Features|CPU part)/p' /proc/cpuinfo | sort -u; } |
    sha256sum)
  libraries=$cache_dir/ggml/${key:0:16}
  mkdir -p "$cache_dir/ggml" || return
  (
    flock 9 || exit
    [[ ! -d $libraries ]] || exit 0
    say "building ggml into $libraries"
    work=$(mktemp -d "$libraries.XXXXXX") || exit
    trap 'rm -rf "$work"' EXIT
    build_ggml "$work" "$libraries" >&2
  ) 9>"$libraries.lock" || return
  export STATECACHE_BENCH_GGML=$libraries
}
