# ./dev bench [FLAG...]
# shellcheck shell=bash disable=SC2154  # common.sh sets root and programs
build release "${programs[@]}" bin/statecache-bench
exec "$root/build/release/bin/statecache-bench" "$@"
