# the codec tests on the NEON kernels, cross-compiled for 64-bit Arm and run under qemu-user
# shellcheck shell=bash disable=SC2154  # common.sh sets root and jobs
install_packages ccache googletest libfmt-dev nlohmann-json3-dev qemu-user
if [[ $(uname -m) == aarch64 ]]; then
  install_packages g++
else
  install_packages g++-aarch64-linux-gnu
fi

out=$root/build/neon
gtest=/usr/src/googletest/googletest
mkdir -p "$out/include"
# These two are only headers here. The rest of /usr/include is for this machine's processor.
ln -sft "$out/include" /usr/include/fmt /usr/include/nlohmann

objects=()
# compile FLAGS SOURCE...: prints the compiler's arguments for each source, each ended by a NUL.
compile() {
  local flags=$1 source
  shift
  for source in "$@"; do
    objects+=("$out/${source##*/}.o")
    printf '%s\0' "$flags" "$source" -o "${objects[-1]}"
  done
}
{
  # Optimized as in a release, since that is where a compiler could change the bytes.
  compile -O2 lib/codec/*.cpp
  # Of values.cpp, the linker keeps only the types' names.
  compile -O0 tests/codec/*.cpp lib/manifest/values.cpp "$gtest"/src/gtest{-all,_main}.cc
} >"$out/arguments"

say "compiling the codec and its tests for Arm"
xargs -0 -a "$out/arguments" -n 4 -P "$jobs" ccache aarch64-linux-gnu-g++ -c -std=c++20 -ffp-contract=off \
  -ffunction-sections -fdata-sections -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-restrict \
  -Werror -Iinclude -Ilib -Itests -isystem "$out/include" -isystem "$gtest/include" -isystem "$gtest" \
  '-DSTATECACHE_GGML_VECTORS="tests/codec/ggml-blocks.safetensors"'
aarch64-linux-gnu-g++ "${objects[@]}" -pthread -Wl,--gc-sections -o "$out/codec_test"

qemu-aarch64 -L /usr/aarch64-linux-gnu "$out/codec_test" "$@" | tee "$out/log"
grep -qE '^\[ +OK \] Kernels/.*/neon ' "$out/log" || {
  say "no test ran on the NEON kernels"
  exit 1
}
