# ./dev lint. Every check runs, whatever the others find.
# shellcheck shell=bash source=scripts/common.sh disable=SC2154  # common.sh sets root, jobs and cache_dir

failed_checks=()

# check NAME COMMAND...
check() {
  local name=$1
  shift
  say "$name"
  "$@" || failed_checks+=("$name")
}

# Paths from the root, each ended by a NUL.
project_files() {
  if [[ -e $root/.git ]]; then
    git -C "$root" ls-files -z --cached --others --exclude-standard
  else
    find "$root" -path "$root/build" -prune -o -type f -printf '%P\0'
  fi
}

is_shell_script() {
  [[ $1 == *.sh ]] || head -n 1 "$1" | grep -qaE '^#!.*[/ ](ba)?sh$'
}

lint() {
  local files=() file cpp=() python=() typed_python=() shell=()
  for file in "$@"; do
    [[ -f $file ]] || refuse "there is no file '$file'"
    files+=("$(realpath --relative-to="$root" -- "$file")")
  done
  [[ $# -gt 0 ]] || mapfile -d '' files < <(project_files)
  cd "$root" || exit

  for file in "${files[@]}"; do
    [[ -f $file ]] || continue # deleted, and not yet committed
    case $file in
      *.cpp | *.h) cpp+=("$file") ;;
      tests/*.py | */tests/*.py) python+=("$file") ;;
      *.py | *.pyi) python+=("$file") typed_python+=("$file") ;;
      *) if is_shell_script "$file"; then shell+=("$file"); fi ;;
    esac
  done
  [[ $((${#cpp[@]} + ${#python[@]} + ${#shell[@]})) -gt 0 ]] || refuse "no C++, Python or shell file to check"

  if [[ ${#shell[@]} -gt 0 ]]; then
    install_packages shellcheck
    check shellcheck shellcheck --external-sources --shell=bash "${shell[@]}"
  fi
  if [[ ${#python[@]} -gt 0 ]]; then
    use_python_tools
    check "ruff check" ruff check --quiet "${python[@]}"
    check "ruff format" ruff format --quiet --diff "${python[@]}"
  fi
  if [[ ${#typed_python[@]} -gt 0 ]]; then
    check mypy mypy --no-error-summary "${typed_python[@]}"
  fi
  if [[ ${#cpp[@]} -gt 0 ]]; then
    # Versions of clang-format disagree with each other, so everyone uses this one.
    install_packages clang-format-14 clang-tidy python3
    check clang-format clang-format-14 --dry-run --Werror "${cpp[@]}"
    configure_bindings
    check clang-tidy python3 scripts/tidy.py --build-dir build/release --cache-dir "$cache_dir/tidy" \
      --jobs "$jobs" "${cpp[@]}"
  fi

  if [[ ${#failed_checks[@]} -gt 0 ]]; then
    say "lint failed:$(printf ' [%s]' "${failed_checks[@]}")"
    return 1
  fi
  say "lint is clean"
}
