# daemons that share through a real Valkey and a real S3 server, and their faults: [--sanitizer=asan|tsan] (downloads both, torch and SmolLM2)
# shellcheck disable=SC2154  # common.sh sets root
source scripts/conda.sh
use_conda weed seaweedfs=4.18
use_conda valkey-server valkey-server=9.1.0
install_packages openssl
use_statecache_python

# The package starts the daemon in its own bin folder, so a sanitizer's build gets a copy of the package's links.
if [[ " $* " =~ \ --sanitizer=(asan|tsan)\  ]]; then
  sanitized=$root/build/${BASH_REMATCH[1]}
  build "${sanitized##*/}" bin/statecached
  rm -rf "$sanitized/python/statecache"
  mkdir -p "$sanitized/python/statecache/bin"
  find "$root/build/release/python/statecache" -mindepth 1 -maxdepth 1 ! -name bin -exec ln -st "$sanitized/python/statecache" {} +
  ln -st "$sanitized/python/statecache/bin" "$sanitized/bin/statecached" "$root/build/release/bin/statecache"
  export PYTHONPATH=$sanitized/python:$PYTHONPATH
  export ASAN_OPTIONS=detect_stack_use_after_return=1 UBSAN_OPTIONS=print_stacktrace=1
  export TSAN_OPTIONS=suppressions=$root/tests/suites/faults/tsan.supp
fi
PYTHONPATH=$PYTHONPATH:$PWD/bench/engines:$PWD/tests/engines python -m pytest tests/suites/fleet "$@"
