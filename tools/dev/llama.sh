# What the llama.cpp suite and benchmark share.
# shellcheck shell=bash disable=SC2154  # common.sh sets root and cache_dir
# shellcheck source=tools/dev/conda.sh
source "$root/tools/dev/conda.sh"

# Puts llama-server on PATH unless one is there, and a python that can write models and start the programs.
use_llama() {
  use_conda llama-server 'llama.cpp=9222=cpu*'
  use_python "$root/tools/dev/requirements-llama.txt" --no-deps
  export LLAMA_SUITE_PROGRAMS=$root/build/release/bin LLAMA_SUITE_MODELS=$cache_dir/gguf
  export HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=$root/tools/bench/engines${PYTHONPATH:+:$PYTHONPATH}
}
