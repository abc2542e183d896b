# installs, the .deb, systemd units, the Dockerfile, alerts, and the README on a clean Debian, as root; or name parts
# shellcheck disable=SC2154  # common.sh sets root
parts=(alerts install systemd deb docker fetchcontent clean_root)
here=$root/tests/suites/packaging

for part in "$@"; do
  [[ " ${parts[*]} " == *" $part "* ]] || refuse "there is no part '$part'; the parts are: ${parts[*]}"
done
[[ $# -eq 0 ]] || parts=("$@")
[[ $EUID -eq 0 ]] || refuse "this suite makes chroots and changes users, so it needs root"
build release installable

failed=()
for part in "${parts[@]}"; do
  started=$SECONDS
  # A shell of its own: within a condition, this one would ignore `set -e`.
  if root=$root bash -euo pipefail "$here/$part.sh"; then
    say "$part passed in $((SECONDS - started)) s"
  else
    say "$part FAILED"
    failed+=("$part")
  fi
done
[[ ${#failed[@]} -eq 0 ]] || { say "failed: ${failed[*]}" && exit 1; }
