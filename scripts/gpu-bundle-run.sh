#!/usr/bin/env bash
# Runs the GPU suite, the benchmark or the self-check with this machine's own python3, torch and Triton.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
# A wheel is a zip file, and unpacking it needs no pip.
python3 -m zipfile --extract "$here"/statecache-*.whl "$packages"
chmod +x "$packages"/statecache/bin/*
export PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH}

case ${1:-} in
  test) python3 -m pytest -ra -p no:cacheprovider "$here/tests" "${@:2}" ;;
  bench) python3 "$here/bench_gpu.py" "${@:2}" ;;
  check) python3 -m statecache.gpu "${@:2}" ;;
  *)
    echo "expected test, bench or check" >&2
    exit 2
    ;;
esac
