# What the llama.cpp suite and benchmark share.
# shellcheck shell=bash disable=SC2154  # common.sh sets root, jobs and cache_dir
# shellcheck source=scripts/conda.sh
source "$root/scripts/conda.sh"
# shellcheck source=scripts/llama_source.sh
source "$root/scripts/llama_source.sh"

build_llama_server() {
  local work=$1 programs=$2
  unpack_llama_cpp 0.3.38 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f "$work" || return
  cmake -S "$work/llama.cpp" -B "$work/build" -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF \
    -DGGML_CCACHE=OFF -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON "-DCMAKE_INSTALL_RPATH=\$ORIGIN" >/dev/null || return
  ninja -C "$work/build" -j "$jobs" --quiet llama-server || return
  cp "$work"/llama.cpp/{,ggml/}include/*.h "$work/build/bin" || return # for programs that embed it
  mv -T "$work/build/bin" "$programs"
}

# Puts llama-server on PATH unless one is there, and a python that can write models and start the programs.
use_llama() {
  use_conda llama-server 'llama.cpp=9222=cpu*'
  use_python "$root/scripts/requirements-llama.txt" --no-deps
  export LLAMA_SUITE_PROGRAMS=$root/build/release/bin LLAMA_SUITE_MODELS=$cache_dir/gguf
  export HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=$root/bench/engines${PYTHONPATH:+:$PYTHONPATH}
}

# The same with a current llama-server, whose first build takes about 20 minutes of processor time.
use_llama_current() {
  local programs
  programs=$(built_once llama-server build_llama_server) || refuse "couldn't build llama-server"
  PATH=$programs:$PATH
  use_llama
}
