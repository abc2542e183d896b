# the Python package in a new environment, from a wheel; or name parts: wheel, abi3, git (which takes HEAD)
# shellcheck disable=SC2154  # common.sh sets root
# shellcheck source=scripts/wheel.sh
source "$root/scripts/wheel.sh"
# shellcheck source=scripts/conda.sh
source "$root/scripts/conda.sh"
here=$root/tests/suites/wheel

[[ $# -gt 0 ]] || set -- wheel abi3
for part in "$@"; do
  [[ $part =~ ^(wheel|abi3|git)$ ]] || refuse "there is no part '$part'; the parts are: wheel abi3 git"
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

# A later Python than the one that built it loads it.
check_abi3() (
  local wheel
  wheel=$(build_abi3_wheel "$work")
  use_conda_python 3.13
  python -m venv "$work/abi3"
  "$work/abi3/bin/pip" install --quiet --no-compile --disable-pip-version-check "$wheel"
  cd "$work" || exit
  PATH=$work/abi3/bin:$PATH python "$here/check_installed.py" "$root/examples/first-hit"
)

share_release_objects
for part in "$@"; do
  started=$SECONDS
  if [[ $part == abi3 ]]; then
    check_abi3
    say "$part passed in $((SECONDS - started)) s"
    continue
  fi
  environment=$work/$part
  python -m venv "$environment"
  install=("$environment/bin/pip" install --quiet --no-compile --disable-pip-version-check
    "$(grep '^numpy==' "$root/scripts/requirements.txt")")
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
