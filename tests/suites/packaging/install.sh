# cmake --install under any prefix: programs, manuals, completions, and a library that others build against.
source tests/suites/packaging/part.sh
install_packages binutils fish man-db zsh

prefix=$work/prefix
quietly cmake --install build/release --prefix "$prefix"
expect "ExecStart=$prefix/bin/statecached --config" cat "$prefix/lib/systemd/system/statecached.service"
expect 'capacity = "16 GiB"' "$prefix/bin/statecached" --check-config --config "$prefix/share/statecache/statecache.toml"
diff -r packaging/helm "$prefix/share/statecache/helm"
mv "$prefix" "$work/moved"
prefix=$work/moved
PATH=$prefix/bin:$PATH

# The manuals have every flag and command of --help, and no fault in their markup.
manual() {
  MANWIDTH=1000 LC_ALL=C man --warnings --manpath "$prefix/share/man" "$1" 2>>"$work/warnings"
}
# check_manual PROGRAM [COMMAND...]
check_manual() {
  local help line
  help=$("$@" --help)
  while read -r line; do
    grep -qF -- "$line" "$work/$1.txt" || fail "the manual lacks this of $*: $line"
  done < <(sed -nE 's/^Usage: //p; s/^  -.*  +//p' <<<"$help")
  while read -r line; do
    check_manual "$@" "$line"
  done < <(sed -nE '/[Cc]ommands:$/,/^$/ s/^  ([a-z-]+) .*/\1/p' <<<"$help")
}
for program in statecache statecached; do
  manual "$program" >"$work/$program.txt"
  check_manual "$program"
done
! grep -qF -- --fsck "$work/statecached.txt" || fail "the manual shows a flag that --help hides"
expect "statecache manifest diff" manual statecachectl
[[ ! -s $work/warnings ]] || fail "man warned: $(<"$work/warnings")"

# complete_in_SHELL LINE: prints what the shell offers at the end of the line.
complete_in_bash() (
  set +eu
  read -ra COMP_WORDS <<<"$1"
  COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
  # shellcheck source=/dev/null
  source "$prefix/share/bash-completion/completions/${COMP_WORDS[0]}"
  "$(complete -p "${COMP_WORDS[0]}" | cut -d ' ' -f 3)"
  echo "${COMPREPLY[*]}"
)
complete_in_fish() {
  # shellcheck disable=SC2016  # fish expands these
  HOME=$work fish --no-config -c 'set fish_complete_path $argv[1]; complete -C $argv[2]' \
    "$prefix/share/fish/vendor_completions.d" "$1"
}
complete_in_zsh() {
  HOME=$work timeout 60 zsh -f "$here/complete.zsh" "$prefix/share/zsh/site-functions" "$1"
}
for shell in bash fish zsh; do
  expect lookup "complete_in_$shell" "statecache loo"
  expect lookup "complete_in_$shell" "statecachectl --json loo"
  expect diff "complete_in_$shell" "statecache --namespace a manifest di"
  expect --max-tokens "complete_in_$shell" "statecache get --max"
  expect --namespace "complete_in_$shell" "statecache get --names"
  expect CMakeLists.txt "complete_in_$shell" "statecache get --manifest CMakeL"
  expect CMakeLists.txt "complete_in_$shell" "statecache manifest check CMakeL"
  expect --capacity "complete_in_$shell" "statecached --cap"
  [[ $("complete_in_$shell" "statecache put --outp") != *--output* ]] || fail "$shell offers get's flag for put"
done

start_daemon statecached
round_trip "$example" "$work" statecache
quietly cmake -S "$here/engine" -B "$work/engine" -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
quietly cmake --build "$work/engine"
expect "restored 3 tokens" "$work/engine/engine"
