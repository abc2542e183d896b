# the GoogleTest suite under AddressSanitizer and UndefinedBehaviorSanitizer
build asan
# A finding must not look like the CLI's exit status for a miss.
export ASAN_OPTIONS=exitcode=99:detect_stack_use_after_return=1${ASAN_OPTIONS:+:$ASAN_OPTIONS}
export UBSAN_OPTIONS=exitcode=99:print_stacktrace=1${UBSAN_OPTIONS:+:$UBSAN_OPTIONS}
run_ctest asan "$@"
