# statecache.gpu, on a GPU if torch has one, else under Triton's interpreter (downloads torch and Triton)
# shellcheck disable=SC2154  # gpu.sh sets bundle
source scripts/gpu.sh
if is_for_bundle; then
  "$bundle/run" test "$@"
else
  use_statecache_python use_triton
  python -m pytest tests/suites/gpu "$@"
fi
