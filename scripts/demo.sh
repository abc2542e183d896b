# ./dev demo
# shellcheck shell=bash disable=SC2154  # common.sh sets root
use_statecache_python
exec python "$root/examples/transformers/demo.py" "$@"
