# the Python package in a new environment, from a wheel; or name parts: wheel, git (which takes HEAD)
# shellcheck disable=SC2154  # common.sh sets root
# shellcheck source=tools/dev/wheel.sh
source "$root/tools/dev/wheel.sh"
here=$root/tests/suites/wheel

[[ $# -gt 0 ]] || set -- wheel
for part in "$@"; do
  [[ $part == wheel || $part == git ]] || refuse "there is no part '$part'; the parts are: wheel git"
done
unset PYTHONPATH LD_LIBRARY_PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# check_package ENVIRONMENT: runs outside the checkout, with that environment first on PATH.
check_package() {
  cd "$work" || exit
  PATH=$1/bin:$PATH python "$here/check_installed.py" "$root/examples/first-hit"
  OUTER_MOUNTS=$(readlink /proc/self/ns/mnt) unshare --map-root-user --mount "$1/bin/python" "$here/check_authorities.py"
  lend_torch "$1"
  # shellcheck disable=SC2016  # the backticks are Markdown's
  sed -n '/^```python$/,/^```$/{/^```/!p;/^```$/q}' "$root/README.md" >example.py
  rm -rf prefix-cache
  "$1/bin/python" example.py | grep -F 'restored_tokens=(0,)'
  "$1/bin/python" example.py | grep -E 'restored_tokens=\([1-9][0-9]{2,},\)'
  cd "$root" || exit
}

# lend_torch ENVIRONMENT: lets it import torch and transformers, without installing them again.
lend_torch() (
  local print_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  use_torch
  python -c "$print_packages" >"$("$1/bin/python" -c "$print_packages")/lent-torch.pth"
)

share_release_objects
for part in "$@"; do
  started=$SECONDS
  environment=$work/$part
  python -m venv "$environment"
  install=("$environment/bin/pip" install --quiet --no-compile --disable-pip-version-check
    "$(grep '^numpy==' "$root/tools/dev/requirements.txt")")
  if [[ $part == wheel ]]; then
    wheel=$(build_wheel)
    "${install[@]}" "$wheel"
  else
    install_packages git
    # pip clones into TMPDIR, and below its base directory ccache shares objects with this checkout.
    TMPDIR=$work CCACHE_BASEDIR=$work "${install[@]}" "git+file://$root"
  fi
  check_package "$environment"
  say "$part passed in $((SECONDS - started)) s"
done
