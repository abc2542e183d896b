#!/usr/bin/env bash
# generate.sh BIN_DIR OUT_DIR: writes man pages and shell completions from the programs' own --help.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
bin=$1 out=$2

# describe PROGRAM [COMMAND...]: the records of parse.awk, for that command and all below it.
describe() {
  local program=$1 records command
  shift
  [[ $# -le 2 ]] || { echo "the help of $program $* isn't laid out as parse.awk expects" >&2 && exit 1; }
  records=$("$bin/$program" "$@" --help | awk -v path="$*" -f "$here/parse.awk")
  echo "$records"
  while read -r command; do
    describe "$program" "$@" "$command"
  done < <(awk -F '\t' '$1 == "command" { print $3 }' <<<"$records")
}

# render FORMAT FILE: from the records of the program in hand.
render() {
  mkdir -p "$(dirname "$out/$2")"
  awk -F '\t' -v names="$names" -v program="${names%% *}" -v version="$version" -v section="$section" \
    -f "$here/common.awk" -f "$here/$1.awk" <<<"$records" >"$out/$2"
}

# generate SECTION PROGRAM [ALIAS...]
generate() {
  local section=$1 program=$2 names=${*:2} version records alias
  version=$("$bin/$program" --version)
  records=$(describe "$program")
  render bash "bash-completion/completions/$program"
  render zsh "zsh/site-functions/_$program"
  render fish "fish/vendor_completions.d/$program.fish"
  render man "man/man$section/$program.$section"
  for alias in "${@:3}"; do
    ln -sf "$program" "$out/bash-completion/completions/$alias"
    echo "complete -c $alias --wraps $program" >"$out/fish/vendor_completions.d/$alias.fish"
    echo ".so man$section/$program.$section" >"$out/man/man$section/$alias.$section"
  done
}

generate 1 statecache statecachectl
generate 8 statecached
