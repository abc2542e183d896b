# What ./dev and its suites share: packages, builds and Python environments.
# shellcheck shell=bash

: "${root:?must be the root of the repository}"
jobs=${STATECACHE_JOBS:-$(nproc)}
cache_dir=${XDG_CACHE_HOME:-${HOME:-$root/build}/.cache}/statecache
# shellcheck disable=SC2034  # used by the scripts that source this one
programs=(bin/statecached bin/statecache)

# Lets checkouts in different directories share compiled objects.
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1

say() {
  echo "dev: $*" >&2
}

refuse() {
  say "$@"
  exit 2
}

# alone NAME COMMAND...: waits for other runs of ./dev that use NAME, as two in .ci/run may.
alone() {
  mkdir -p "$root/build"
  flock --close "$root/build/.$1.lock" "${@:2}"
}

# install_packages PACKAGE...: installs those that are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "this system has no apt-get; make sure that it has the equivalents of: $*"
    return
  fi
  local installed package output missing=() as_root=()
  installed=$(dpkg-query --show --showformat='${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
  for package in "$@"; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
  done
  [[ ${#missing[@]} -gt 0 ]] || return 0

  if [[ $EUID -ne 0 ]]; then
    command -v sudo >/dev/null || refuse "sudo is missing; as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  # One broken third-party source fails the update, and needn't stop the install.
  alone apt "${as_root[@]}" apt-get update -qq >&2 || say "apt-get update failed; trying the package lists as they are"
  # dpkg prints three lines for each package, which would bury what the user came for.
  if ! output=$(alone apt "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}" 2>&1); then
    tail -n 30 <<<"$output" >&2
    refuse "apt-get couldn't install ${missing[*]}"
  fi
}

# install_build_packages [PACKAGE...]: what a build needs, and those.
# shellcheck disable=SC2120
install_build_packages() {
  local boost=libboost-dev
  # Debian 12's default Boost is 1.74, whose Asio lacks cancellation.
  if grep -qsx 'VERSION_CODENAME=bookworm' /etc/os-release; then
    boost=libboost1.81-dev
  fi
  install_packages g++ cmake ninja-build ccache pkgconf "$boost" \
    libcereal-dev libcli11-dev libcurl4-openssl-dev libexpat1-dev libfmt-dev libgmock-dev libgtest-dev \
    librocksdb-dev libspdlog-dev libssl-dev libsystemd-dev libtomlplusplus-dev libxxhash-dev libzstd-dev \
    nlohmann-json3-dev prometheus-cpp-dev "$@"
}

# configure PRESET [CMAKE FLAG...]: makes build/PRESET, or brings it up to date.
configure() {
  install_build_packages
  alone "$1" cmake -S "$root" --preset "$1" --log-level=WARNING "${@:2}" \
    ${STATECACHE_WERROR:+"-DSTATECACHE_WERROR=$STATECACHE_WERROR"} >/dev/null
}

# build PRESET [TARGET...]: builds those targets, or all. Standard output is left to the programs.
build() {
  local preset=$1
  shift
  configure "$preset"
  alone "$preset" ninja -C "$root/build/$preset" -j "$jobs" "$@" >&2
}

# run_ctest PRESET [FLAG...]
run_ctest() {
  local preset=$1
  shift
  ctest --test-dir "$root/build/$preset" --parallel "$jobs" --output-on-failure --no-tests=error --progress "$@"
}

# use_python REQUIREMENTS [PIP FLAG...]: puts an environment with those pinned packages first on PATH. It is
# named after the interpreter and the pins, so checkouts share it, and a changed pin makes a new one.
use_python() {
  local requirements=$1 key environment
  shift
  if ! python3 -c 'import ensurepip, venv' 2>/dev/null; then
    install_packages python3 python3-venv ca-certificates
  fi
  key=$({ python3 -c 'import sys; print(sys.base_prefix, sys.version)' && cat "$requirements"; } | sha256sum)
  environment=$cache_dir/python/${key:0:16}
  mkdir -p "$cache_dir/python"
  (
    flock 9
    if [[ ! -e $environment/.complete ]]; then
      say "installing ${requirements#"$root/"} into $environment"
      python3 -m venv --clear "$environment"
      "$environment/bin/pip" install --quiet --no-compile --disable-pip-version-check "$@" -r "$requirements" >&2
      touch "$environment/.complete"
    fi
  ) 9>"$environment.lock"
  export PATH=$environment/bin:$PATH
  # Without bytecode, each import of torch or vLLM takes several times as long.
  unset PYTHONDONTWRITEBYTECODE
  export PYTHONPYCACHEPREFIX=$cache_dir/bytecode
}

# add_python_packages REQUIREMENTS: puts those first on PYTHONPATH, and leaves the environment itself alone.
add_python_packages() {
  local packages
  packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  packages=${packages%/*}/$(sha256sum <"$1" | cut -c 1-16)
  if [[ ! -e $packages/.complete ]]; then
    say "installing ${1#"$root/"} into $packages"
    pip install --quiet --no-compile --no-deps --disable-pip-version-check --upgrade --target "$packages" -r "$1" >&2
    touch "$packages/.complete"
  fi
  export PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH}
}

# The linters, and what builds the Python package.
use_python_tools() {
  use_python "$root/scripts/requirements.txt"
  if ! python -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null; then
    install_packages python3-dev
  fi
}

# Adds the native module of the Python package to build/release, outside the default targets.
configure_bindings() {
  use_python_tools
  configure release "-DSTATECACHE_PYTHON=$(command -v python)"
}

use_torch() {
  use_python "$root/scripts/requirements-torch.txt" --no-deps
}

# vLLM and LMCache, with their telemetry off and their sockets on loopback.
use_vllm() {
  install_packages libnuma1
  use_python "$root/scripts/requirements-vllm.txt" --no-deps
  export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 LMCACHE_TRACK_USAGE=false VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
}

# vLLM's newest release, which has no CPU build. Its Python runs on the kernels of use_vllm's older one.
use_vllm_current() {
  local older
  use_vllm
  older=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  add_python_packages "${STATECACHE_VLLM_REQUIREMENTS:-$root/scripts/requirements-vllm-current.txt}"
  ln -sft "${PYTHONPATH%%:*}/vllm" "$older"/vllm/_C{,_AVX2,_AVX512}.abi3.so
  export VLLM_TARGET_DEVICE=cpu TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
}

# SGLang compiles its page hash at first use.
use_sglang() {
  install_packages libnuma1
  use_python "$root/scripts/requirements-sglang.txt" --no-deps
  export HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo SGLANG_HOST_IP=127.0.0.1 TORCH_EXTENSIONS_DIR=$cache_dir/extensions
}

# on_loopback COMMAND...: runs it in a network that has nothing else, for programs that listen on every address.
on_loopback() {
  install_packages iproute2
  PATH=$PATH:/usr/sbin:/sbin unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' - "$@"
}

use_triton() {
  use_torch
  add_python_packages "${STATECACHE_TRITON_REQUIREMENTS:-$root/scripts/requirements-triton.txt}"
}

# use_statecache_python [use_torch | use_triton | use_vllm | use_vllm_current | use_sglang]: puts that python first on
# PATH, and has it import statecache from this checkout. The package is a directory of links beside the native module, so edits to
# its files need no build.
# shellcheck disable=SC2120
use_statecache_python() {
  local package=$root/build/release/python/statecache
  configure_bindings
  alone release ninja -C "$root/build/release" -j "$jobs" "${programs[@]}" _native >&2
  find "$package" -maxdepth 1 -xtype l -delete
  find "$root/python/statecache" -mindepth 1 -maxdepth 1 ! -name __pycache__ -exec ln -sft "$package" {} +
  ln -sft "$package" "$root/build/release/bin"
  "${1:-use_torch}"
  export PYTHONPATH=${package%/*}${PYTHONPATH:+:$PYTHONPATH}
}
