# The bundle that takes the GPU suite and benchmark to a machine with no compiler and no network.
# shellcheck shell=bash disable=SC2154  # common.sh sets root and cache_dir
# shellcheck source=scripts/conda.sh
source "$root/scripts/conda.sh"
# shellcheck source=scripts/wheel.sh
source "$root/scripts/wheel.sh"

bundle=$root/build/gpu-bundle

# Leaves the wheel for Python 3.12 and later, the tests and the benchmark in build/gpu-bundle.
build_gpu_bundle() {
  rm -rf "$bundle"
  mkdir -p "$bundle/tests"
  build_abi3_wheel "$bundle" >/dev/null
  cp "$root"/tests/suites/gpu/*.py "$root/tests/codec/ggml-blocks.safetensors" "$bundle/tests"
  cp "$root/bench/engines/bench_gpu.py" "$bundle"
  install "$root/scripts/gpu-bundle-run.sh" "$bundle/run"
  echo "$bundle"
}

# Whether this is a machine that the bundle was brought to.
is_for_bundle() {
  [[ -x $bundle/run && ! -e $root/build/release/build.ninja ]]
}
