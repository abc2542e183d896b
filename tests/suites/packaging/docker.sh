# The Dockerfile builds, and its image serves an engine's container as compose.yaml has it. No Docker engine
# is needed: buildah builds it on a clean root of this machine's release, and runs it under chroot.
source tests/suites/packaging/part.sh
source scripts/conda.sh
install_packages buildah jq openssl python3
use_conda weed seaweedfs=4.18
make_base

buildah=(buildah --root "$work/images" --runroot "$work/state" --storage-driver vfs)
container=$("${buildah[@]}" from scratch)
quietly "${buildah[@]}" add "$container" "$base_tar" /
quietly "${buildah[@]}" commit --rm "$container" base

# With this machine's ccache and the flags of build/release, nothing is compiled twice. ccache also hashes the locale.
locale=()
for name in LANG LC_ALL; do
  [[ ! -v $name ]] || locale+=(--build-arg "$name=${!name}")
done
quietly "${buildah[@]}" build --isolation chroot --pull=never --format docker --tag statecache \
  --build-arg BUILD_IMAGE=localhost/base --build-arg RUNTIME_IMAGE=localhost/base \
  --build-arg STATECACHE_JOBS="$jobs" "${locale[@]}" \
  --build-arg STATECACHE_WERROR="$(sed -n 's/^STATECACHE_WERROR:BOOL=//p' build/release/CMakeCache.txt)" \
  --build-arg CCACHE_DIR=/ccache --volume "$(ccache --get-config cache_dir):/ccache" .

# image FILTER: from the image's configuration, a value on each line.
image() {
  "${buildah[@]}" inspect --type image statecache | jq -r ".Docker.config$1"
}
mapfile -t entry_point < <(image '.Entrypoint[]')
mapfile -t health_check < <(image '.Healthcheck.Test[1:][]')
container=$("${buildah[@]}" from --pull=never statecache)
run=("${buildah[@]}" run --isolation chroot)

# A new volume starts as a copy of the image's directory.
files=$("${buildah[@]}" mount "$container")
volumes=()
for volume in $(image '.Volumes | keys[]'); do
  mkdir -p "$(dirname "$work/volumes$volume")"
  cp -a "$files$volume" "$work/volumes$volume"
  volumes+=(--volume "$work/volumes$volume:$volume")
  # Or else buildah may mount a volume of its own over this one.
  quietly "${buildah[@]}" config --volume "$volume-" "$container"
done
in_daemon=("${run[@]}" "${volumes[@]}" "$container" --)
expect "(statecache)" "${in_daemon[@]}" id
[[ -s $files/etc/ssl/certs/ca-certificates.crt ]] || fail "the image trusts no authority, so no HTTPS bucket"
[[ ! -e $files/usr/bin/g++ ]] || fail "the image holds the compiler"

group=$(sed -n 's/.*group_add: \["\([0-9]*\)"\].*/\1/p' packaging/compose.yaml)
mkdir -m 0777 "$work/out"
cp -r "$example" "$work/example"
chmod -R a+rX "$work/example"
# in_engine GROUP COMMAND...
in_engine() {
  "${run[@]}" --user "1000:$1" --volume "$work/volumes/run/statecache:/run/statecache:ro" \
    --volume "$work/example:$work/example:ro" --volume "$work/out:$work/out" "$container" -- "${@:2}"
}
lookup=(statecache lookup --manifest "$work/example/manifest.json" --tokens "$work/example/next-prompt.json")

# Killing buildah would leave the daemon running.
trap '"${in_daemon[@]}" statecache shutdown >/dev/null 2>&1 || true; clean_up' EXIT
# start_container [FLAG...]
start_container() {
  "${in_daemon[@]}" "${entry_point[@]}" --log-level warning "$@" &
  eventually "${in_daemon[@]}" "${health_check[@]}"
}
stop_container() {
  expect "" "${in_daemon[@]}" statecache shutdown
  wait $!
}

start_container
round_trip "$work/example" "$work/out" in_engine "$group" statecache
expect_failure "Permission denied" in_engine 1000 "${lookup[@]}"
expect_failure admin.sock in_engine "$group" statecache status
stop_container
expect_failure admin.sock "${in_daemon[@]}" "${health_check[@]}"

start_container
expect "hit: 9 of 14 tokens" in_engine "$group" "${lookup[@]}"
stop_container

# A new store gets its hit from an HTTPS bucket, once the image's own list of authorities includes the bucket's.
bucket=$work/bucket
mkdir "$bucket"
PYTHONPATH=$root/bench/engines:$root/tests/suites/fleet python3 -B "$here/https_bucket.py" "$bucket" &
bucket_server=$!
eventually test -s "$bucket/statecache.toml"
chmod a+rX "$bucket" "$bucket"/{s3,s3/credentials,statecache.toml}
in_daemon=("${run[@]}" "${volumes[@]}" --volume "$bucket:$bucket:ro" "$container" --)
start_on_a_new_store() {
  start_container --config "$bucket/statecache.toml" --data-dir "/var/lib/statecache/$1"
}
has_uploaded() {
  "${in_daemon[@]}" statecache stats --json | jq -e '.s3_uploaded_objects > 0 and .s3_queued_uploads == 0'
}

start_on_a_new_store untrusting
expect "certificate" "${in_daemon[@]}" statecache status
stop_container
cat "$bucket/tls/certificate.pem" >>"$files/etc/ssl/certs/ca-certificates.crt"
start_on_a_new_store writer
round_trip "$work/example" "$work/out" in_engine "$group" statecache
eventually has_uploaded
stop_container
start_on_a_new_store reader
# The next prompt shares too few tokens to hit through a bucket.
expect "hit: 16 of 16 tokens" in_engine "$group" "${lookup[@]/next-prompt/prompt}"
stop_container
kill $bucket_server
wait $bucket_server
