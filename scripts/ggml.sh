# The codecs' baseline: ggml, built for this processor.
# shellcheck shell=bash disable=SC2154  # common.sh sets root and jobs
# shellcheck source=scripts/llama_source.sh
source "$root/scripts/llama_source.sh"

build_ggml() {
  local work=$1 libraries=$2
  unpack_llama_cpp 0.3.23 85493cd887b543588941e8704640fef6a54c057443292e527559c30728375ffd "$work" || return
  # This copy of ggml builds only as part of another project.
  printf '%s\n' 'cmake_minimum_required(VERSION 3.14)' 'project(baseline C CXX)' 'add_subdirectory(llama.cpp/ggml)' \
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
  STATECACHE_BENCH_GGML=$(built_once ggml build_ggml) || return
  export STATECACHE_BENCH_GGML
}
