# Programs from conda-forge, for the suites and benchmarks that run beside them.
# shellcheck shell=bash disable=SC2154  # common.sh sets cache_dir

# use_conda PROGRAM SPEC...: unless the program is on PATH, puts an environment with those packages there. It goes
# last, so that its openssl and the like hide nothing. It is named after the specs, so checkouts share it, and a
# changed pin makes a new one.
use_conda() {
  local name=$1 key environment
  shift
  ! command -v "$name" >/dev/null || return 0
  key=$(printf '%s\n' "$(uname -m)" "$@" | sha256sum)
  environment=$cache_dir/conda/$name-${key:0:16}
  mkdir -p "$cache_dir/conda"
  (
    flock 9
    if [[ ! -e $environment/.complete ]]; then
      command -v micromamba >/dev/null ||
        refuse "micromamba is missing, and is needed to get $* from conda-forge; install it, or put $name on PATH"
      say "installing $* into $environment"
      rm -rf --one-file-system "$environment"
      micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge "$@" >&2 ||
        refuse "micromamba couldn't install $*"
      touch "$environment/.complete"
    fi
  ) 9>"$environment.lock" || exit
  export PATH=$PATH:$environment/bin
}

# use_conda_python VERSION: puts that Python first on PATH, with pip. One that is there already may lack its headers.
use_conda_python() {
  use_conda "conda-python-$1" "python=$1" pip
  PATH=${PATH##*:}:$PATH
}
