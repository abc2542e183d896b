# the GoogleTest suite under AddressSanitizer and UndefinedBehaviorSanitizer
# The api tests need the llama.cpp proxy only for its --help, and that and the benchmark are a fifth of the build.
configure asan
mapfile -t tests < <(ninja -C build/asan -t targets all | sed -nE '/api_test|faults_test/d; s|^(tests/\w+_test):.*|\1|p')
build asan "${tests[@]}"
# A finding must not look like the CLI's exit status for a miss.
export ASAN_OPTIONS=exitcode=99:detect_stack_use_after_return=1${ASAN_OPTIONS:+:$ASAN_OPTIONS}
export UBSAN_OPTIONS=exitcode=99:print_stacktrace=1${UBSAN_OPTIONS:+:$UBSAN_OPTIONS}
run_ctest asan -E '^api|FallsBehind' "$@"
