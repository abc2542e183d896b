# kills, power loss, failing and rotten disks, stalls, fuzzing: [--long] [crashes|mutants|fuzz|tsan]...
# shellcheck disable=SC2154  # common.sh sets root and jobs
tests=$root/build/release/tests
fuzz_seconds=5
parts=()
for word in "$@"; do
  case $word in
    --long) export FAULTS_LONG=1 && fuzz_seconds=120 ;;
    crashes | mutants | fuzz | tsan) parts+=("$word") ;;
    *) refuse "the faults suite takes --long, crashes, mutants, fuzz and tsan, and not '$word'" ;;
  esac
done
[[ ${#parts[@]} -gt 0 ]] || parts=(crashes mutants fuzz ${FAULTS_LONG:+tsan})

# with_servers COMMAND...: for the tests that turn everything on.
with_servers() (
  source scripts/conda.sh
  use_conda weed seaweedfs=4.18
  use_conda valkey-server valkey-server=9.1.0
  install_packages python3
  PYTHONPATH=$root/bench/engines python3 -B tests/suites/faults/with_servers.py "$@"
)

faults_crashes() {
  build release faults_test
  with_servers "$tests/faults_test"
}

# caught FINDINGS COMMAND...: the command must fail, with a finding that matches that pattern.
caught() {
  local findings=$1 finding output
  shift
  if output=$("$@" 2>&1) || ! finding=$(grep -m 1 -oE "$findings" <<<"$output"); then
    echo "$output"
    refuse "a mutant wasn't caught: $*"
  fi
  say "a mutant was caught: $finding"
}

faults_mutants() {
  build release faults_test statecached_without_sync faults_test_without_checksum
  # Timing decides which broken promise the audit meets first.
  caught "a put that was owed is lost|a put is neither whole nor absent" \
    env FAULTS_DAEMON="$tests/statecached_without_sync" "$tests/faults_test" --gtest_filter=Crashes.PowerLoss/OneDisk
  caught "wrong bytes" "$tests/faults_test_without_checksum" '--gtest_filter=Damage.*'
}

fuzz_target() {
  local work=$tests/fuzz target=$1
  mkdir -p "$work/corpus/$target"
  if ! FUZZ_TARGET=$target FUZZ_CORPUS=$work/corpus/$target "$work/statecache-fuzz" "$work/corpus/$target" \
    -max_total_time="$fuzz_seconds" -seed="${FAULTS_SEED:-1}" -timeout=30 -rss_limit_mb=1024 -malloc_limit_mb=128 \
    -artifact_prefix="$work/$target-" 2>"$work/$target.log"; then
    tail -n 60 "$work/$target.log"
    refuse "the fuzzer has a finding in $target"
  fi
  say "$target: $(tail -n 1 "$work/$target.log")"
}

faults_fuzz() {
  install_packages clang libclang-rt-dev
  build release fuzzer
  export -f fuzz_target say refuse
  "$tests/fuzz/statecache-fuzz" |
    tests=$tests fuzz_seconds=$fuzz_seconds xargs -n 1 -P "$jobs" bash -c 'fuzz_target "$@"' -
}

faults_tsan() {
  build tsan client_test store_test faults_test
  export TSAN_OPTIONS=halt_on_error=1:exitcode=99:suppressions=$root/tests/suites/faults/tsan.supp
  # It can't follow threads that a forked child starts.
  local left_out='Fork|AChild'
  [[ -n ${FAULTS_LONG:-} ]] || left_out+='|FallsBehind|/tcp|/tls|Oracle.*/[1-9]|Retentions\.(Last|End|Give|Cover)'
  run_ctest tsan -R '^(client|store)\.' -E "$left_out"
  FAULTS_LONG='' with_servers "$root/build/tsan/tests/faults_test" '--gtest_filter=Crashes.Kills/*:Daemon.*:Soak.*:CorruptIndex.*'
}

for part in "${parts[@]}"; do
  "faults_$part"
done
