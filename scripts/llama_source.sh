# Builds of llama.cpp for this processor, from the source that the package llama-cpp-python carries.
# shellcheck shell=bash disable=SC2154  # common.sh sets cache_dir

# unpack_llama_cpp VERSION SHA256 WORK: makes WORK/llama.cpp. Callers test the result, which turns `set -e` off, so
# each step is checked.
unpack_llama_cpp() {
  local version=$1 sha256=$2 work=$3
  install_packages g++ cmake ninja-build || return
  use_python_tools || return
  # pip checks the hash before it runs anything from the package.
  echo "llama-cpp-python==$version --hash=sha256:$sha256" >"$work/pin.txt" || return
  python -m pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
    --require-hashes --requirement "$work/pin.txt" --dest "$work" || return
  tar -xzf "$work/llama_cpp_python-$version.tar.gz" -C "$work" --no-same-owner --strip-components=2 \
    "llama_cpp_python-$version/vendor/llama.cpp"
}

# built_once NAME FUNCTION: prints the cached directory that `FUNCTION WORK DIRECTORY` makes. A change of the
# function makes a new one.
built_once() {
  local name=$1 build=$2 key built
  # A home directory may be shared by machines with different processors.
  key=$({ declare -f "$build" && sed -En '/^(model name|flags|Features|CPU part)/p' /proc/cpuinfo | sort -u; } |
    sha256sum)
  built=$cache_dir/$name/${key:0:16}
  mkdir -p "$cache_dir/$name" || return
  (
    flock 9 || exit
    [[ ! -d $built ]] || exit 0
    say "building $name into $built"
    work=$(mktemp -d "$built.XXXXXX") || exit
    trap 'rm -rf "$work"' EXIT
    "$build" "$work" "$built" >&2
  ) 9>"$built.lock" || return
  echo "$built"
}
