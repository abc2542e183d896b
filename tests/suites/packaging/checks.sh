# Checks that need nothing but bash and a base system, so that they also run in a clean root.
# shellcheck shell=bash

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# expect TEXT COMMAND...: it succeeds, and prints the text.
expect() {
  local text=$1 output
  shift
  output=$("$@" 2>&1) || fail "$* gave status $?: $output"
  [[ $output == *"$text"* ]] || fail "$* didn't print '$text', but: $output"
}

# expect_failure TEXT COMMAND...
expect_failure() {
  local text=$1 output
  shift
  ! output=$("$@" 2>&1) || fail "$* succeeded: $output"
  [[ $output == *"$text"* ]] || fail "$* didn't print '$text', but: $output"
}

# eventually COMMAND...: it succeeds within about a minute.
eventually() {
  local tries output
  for ((tries = 0; tries < 600; tries++)); do
    output=$("$@" 2>&1) && return
    sleep 0.1
  done
  fail "$* never succeeded: $output"
}

# round_trip EXAMPLE OUT_DIR CLI...: stores the README's example, and gets it back bit for bit.
round_trip() {
  local example=$1 out=$2
  shift 2
  local request=(--manifest "$example/manifest.json" --tokens "$example/prompt.json")
  expect "stored 16 tokens" "$@" put "${request[@]}" --input "$example/state.safetensors"
  expect "hit: 16 of 16 tokens" "$@" get "${request[@]}" --output "$out/state.safetensors"
  cmp <(tail -c 4096 "$example/state.safetensors") <(tail -c 4096 "$out/state.safetensors") ||
    fail "the tensors came back changed"
}

# unit_value FILE KEY: the values of that key in a systemd unit, a line each.
unit_value() {
  sed -n "s/^$2=//p" "$1"
}
