# ./dev bench. Each part is a program that takes --json, --quality and --only NAME; their ratios are joined.
# shellcheck shell=bash disable=SC2154  # common.sh sets root and programs

# shellcheck source=scripts/conda.sh
source "$root/scripts/conda.sh"

# A peer that can't be had only leaves its ratios out.
find_peers() {
  local valkey
  if [[ $* != *--only* || $* =~ (valkey|read|put|lookup|extents)$ ]] && ! command -v valkey-server >/dev/null; then
    valkey=$(use_conda valkey-server valkey-server=9.1.0 && command -v valkey-server) &&
      export STATECACHE_BENCH_VALKEY=$valkey
  fi
  if [[ $* != *--only* || $* =~ (codec|code_.*)$ ]]; then
    # shellcheck source=scripts/ggml.sh
    source "$root/scripts/ggml.sh"
    use_ggml || true
  fi
}

bench_store() {
  [[ $1 == --help ]] || find_peers "$@"
  build release "${programs[@]}" bin/statecache-bench
  "$root/build/release/bin/statecache-bench" "$@"
}

bench_transformers() {
  use_statecache_python
  python "$root/bench/engines/bench_transformers.py" "$@"
}

bench_quality() {
  use_statecache_python
  python "$root/bench/engines/bench_quality.py" "$@"
}

bench_llama() {
  # shellcheck source=scripts/llama.sh
  source "$root/scripts/llama.sh"
  use_llama_current
  build release "${programs[@]}" bin/statecache-llama
  python "$root/bench/engines/bench_llama.py" "$@"
}

bench_vllm() {
  use_statecache_python use_vllm
  python "$root/bench/engines/bench_vllm.py" "$@"
}

bench_gpu() {
  # shellcheck source=scripts/gpu.sh
  source "$root/scripts/gpu.sh"
  if is_for_bundle; then
    "$bundle/run" bench "$@"
  else
    use_statecache_python use_triton
    python "$root/bench/engines/bench_gpu.py" "$@"
  fi
}

bench_s3() {
  if ! (use_conda weed seaweedfs=4.18); then
    echo "SeaweedFS can't be had, so the S3 ratios are left out."
    return
  fi
  use_conda weed seaweedfs=4.18
  install_packages curl
  use_statecache_python
  python "$root/bench/engines/bench_s3.py" "$@"
}

bench_peers() {
  if ! (use_conda valkey-server valkey-server=9.1.0); then
    echo "Valkey can't be had, so the ratios of peers are left out."
    return
  fi
  use_conda valkey-server valkey-server=9.1.0
  use_statecache_python
  python "$root/bench/engines/bench_peers.py" "$@"
}

bench_packed() {
  use_conda weed seaweedfs=4.18
  use_statecache_python
  python "$root/bench/engines/bench_packed.py" "$@"
}

use_mooncake() {
  use_python "$root/scripts/requirements-mooncake.txt" --no-deps
}

# Parts of Mooncake listen on every address, so it gets a network with nothing but loopback.
bench_mooncake() {
  if ! on_loopback true || ! (use_mooncake && python -c 'import mooncake'); then
    echo "Mooncake, or a network namespace for it, can't be had, so its ratios are left out."
    return
  fi
  install_packages libibverbs1
  use_statecache_python use_mooncake
  on_loopback python "$root/bench/engines/bench_mooncake.py" "$@"
}

bench_sglang() {
  use_statecache_python use_sglang
  on_loopback python "$root/bench/engines/bench_sglang.py" "$@"
}

parts=(store mooncake s3 peers transformers)
only=()
json=false
while [[ $# -gt 0 ]]; do
  case $1 in
    --json) json=true ;;
    --quality) parts=(quality) only=() ;;
    --only)
      [[ $# -gt 1 ]] || refuse "expected a name after --only"
      shift
      case $1 in
        store | mooncake | s3 | peers | packed | transformers | llama | vllm | sglang | gpu) parts=("$1") only=() ;;
        put_mooncake | put_disk_mooncake | get_mooncake | get_disk_mooncake | tcp_mooncake)
          parts=(mooncake) only=(--only "$1")
          ;;
        s3_read | s3_fetch | s3_local | s3_local_search | s3_local_lookup | s3_first) parts=(s3) only=(--only "$1") ;;
        peer_read | peer_read_tls | peer_local | peer_local_search | peer_local_lookup) parts=(peers) only=(--only "$1") ;;
        gpu_restore_exact | gpu_restore_q8 | gpu_restore_small | gpu_ttft_hit) parts=(gpu) only=(--only "$1") ;;
        vllm_*ttft_hit | vllm_*ttft_short_hit | vllm_*ttft_miss) parts=(vllm) only=(--only "$1") ;;
        packed_size | packed_read | packed_put | packed_bucket_size) parts=(packed) only=(--only "$1") ;;
        sglang_get_file | sglang_set_file) parts=(sglang) only=(--only "$1") ;;
        ttft_hit | ttft_short_hit | ttft_miss | miss_throughput | batch_cold | score_hit) parts=(transformers) only=(--only "$1") ;;
        llama_worst_bare | llama_users_bare | llama_ttft_hit | llama_disk) parts=(llama) only=(--only "$1") ;;
        *) parts=(store) only=(--only "$1") ;;
      esac
      ;;
    -h | --help)
      bench_store --help
      echo "./dev bench also takes --only store for all of those, and:"
      echo "    mooncake: put_mooncake, put_disk_mooncake, get_mooncake, get_disk_mooncake, tcp_mooncake"
      echo "    s3: s3_read, s3_fetch, s3_local, s3_local_search, s3_local_lookup, s3_first"
      echo "    peers: peer_read, peer_read_tls, peer_local, peer_local_search, peer_local_lookup"
      echo "    transformers: ttft_hit, ttft_short_hit, ttft_miss, miss_throughput, batch_cold, score_hit"
      echo "    packed, which runs only on request: packed_size, packed_read, packed_put, packed_bucket_size"
      echo "    llama, which runs only on request: llama_worst_bare, llama_users_bare, llama_ttft_hit, llama_disk"
      echo "    vllm, which runs only on request: vllm_ttft_hit, vllm_ttft_short_hit, vllm_ttft_miss"
      echo "    sglang, which runs only on request: sglang_get_file, sglang_set_file"
      echo "    gpu, which runs only on request: gpu_restore_exact, gpu_restore_q8, gpu_restore_small, gpu_ttft_hit"
      echo "./dev bench --quality measures what each cache type does to two models' predictions."
      exit
      ;;
    *) refuse "bench takes --json and --only NAME, and not '$1'" ;;
  esac
  shift
done

output=$(mktemp)
trap 'rm -f "$output"' EXIT
for part in "${parts[@]}"; do
  "bench_$part" --json "${only[@]}" | tee -a "$output" | sed -u '/^{"ratios": /d'
done
if $json; then
  echo "{\"ratios\": {$(sed -n 's/^{"ratios": {\(..*\)}}$/\1/p' "$output" | paste -sd, | sed 's/,"/, "/g')}}"
fi
