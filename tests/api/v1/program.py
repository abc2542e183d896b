"""Uses the whole Python API of the first release. It starts a daemon, and needs torch and transformers."""

import json
import pickle
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import statecache as sc
from statecache.transformers import BypassWarning, PrefixCache, Reuse, wrap

WIDTH = 32
PATIENCE = 60.0


def failure_of(call):
    try:
        call()
    except sc.Error as error:
        return error
    raise AssertionError("the call succeeded")


def spelled(*words):
    return " ".join(words)


def use_words():
    code = sc.ErrorCode
    assert spelled(code.INVALID_ARGUMENT, code.UNKNOWN_MANIFEST, code.MISSING_PREFIX, code.LEASE_GONE) == (
        "invalid_argument unknown_manifest missing_prefix lease_gone"
    )
    assert spelled(code.DAMAGED, code.NO_SPACE, code.REFUSED, code.BUSY) == "damaged no_space refused busy"
    assert spelled(code.UNAVAILABLE, code.DEADLINE_EXCEEDED, code.IO) == "unavailable deadline_exceeded io"
    assert (
        spelled(code.PROTOCOL, code.VERSION_MISMATCH, code.INTERNAL) == "protocol version_mismatch internal"
    )
    stop = sc.StopReason
    assert (
        spelled(stop.COMPLETE, stop.UNKNOWN_MANIFEST, stop.DIVERGED) == "complete unknown_manifest diverged"
    )
    assert spelled(stop.EVICTED, stop.EXPIRED, stop.DAMAGED) == "evicted expired damaged"
    assert spelled(stop.NO_CHECKPOINT, stop.INCOMPLETE_WINDOW) == "no_checkpoint incomplete_window"
    d = sc.DType
    assert (
        spelled(d.F64, d.F32, d.F16, d.BF16, d.I32, d.U32, d.I64, d.U8) == "f64 f32 f16 bf16 i32 u32 i64 u8"
    )
    assert spelled(sc.Role.KEY, sc.Role.VALUE, sc.Role.ROWS, sc.Role.STATE) == "key value rows state"
    assert spelled(sc.KvStorage.EXACT, sc.KvStorage.F16) == "exact f16"
    assert spelled(sc.Transform.NONE, sc.Transform.ROTATED, sc.Transform.CENTERED) == "none rotated centered"
    t = sc.CacheQuantType
    assert spelled(t.F32, t.F16, t.BF16, t.Q8_0, t.Q5_1, t.Q5_0, t.Q4_1, t.Q4_0, t.IQ4_NL) == (
        "f32 f16 bf16 q8_0 q5_1 q5_0 q4_1 q4_0 iq4_nl"
    )
    assert (t("Iq4Nl"), t.from_u8(number=3), t.Q8_0.to_u8()) == (t.IQ4_NL, t.Q8_0, 3)
    assert (t.Q8_0.next(), t.F32.prev()) == (t.Q5_1, t.IQ4_NL)
    assert (t.Q8_0.group_values, t.Q8_0.group_bytes, t.Q8_0.row_bytes(values=33)) == (32, 34, 68)
    assert sc.Error(message="later", code=code.BUSY).code == "busy"
    assert isinstance(sc.InvalidArgumentError(message="wrong"), ValueError)
    assert sc.__version__.count(".") == 2


def use_values():
    axis = sc.StateTensorDimension
    axes = [axis.batch(), axis.prefix_tokens(), axis.prefix_tokens_div(n=4), axis.prefix_tokens_rem(n=4)]
    axes += [axis.fixed(n=8), axis.scalar()]
    assert [each.extent(batch=2, tokens=11) for each in axes] == [2, 11, 2, 3, 8, 1]
    assert (axes[2].kind, axes[2].n, str(axes[2])) == ("prefix_tokens_div", 4, "prefix_tokens_div(4)")
    assert json.loads(axis(kind="fixed", n=8).to_json()) == {"fixed": 8}
    assert isinstance(failure_of(lambda: axis.fixed(0)), sc.InvalidArgumentError)

    formats = sc.LinearFormats(weight="NVFP4/g16", activation="fp8/token")
    assert (formats.weight, formats.activation) == ("nvfp4/g16", "fp8/token")
    rule = {"match": "*.mlp.*", **json.loads(formats.to_json())}
    precision = sc.ServePrecision(source={"policy": {"tier": "nvfp4", "engine": [rule]}})
    assert (precision.formats_for(module="a.mlp.up"), precision.formats_for("lm_head")) == (formats, None)
    assert precision.policy["tier"] == "nvfp4"
    assert sc.ServePrecision(json.loads(precision.to_json())) == precision != sc.ServePrecision()


def use_capture_shapes():
    axis, phase, kind = sc.ObservationAxis, sc.CapturePhase, sc.CaptureErrorKind
    request = sc.CaptureRequestShape(batch=2, prompt_tokens=10, max_predictions=4)
    assert (request.batch, request.prompt_tokens, request.max_predictions) == (2, 10, 4)
    axes = [axis.known(n=8), axis.batch(), axis.sequence(), axis.token_rows(), axis.context()]
    point = sc.ObservationPoint(name="scores", axes=axes)
    assert (point.name, point.axes[0]) == ("scores", axis(kind="known", n=8))
    assert json.loads(point.to_json())["axes"][1] == json.loads(axis.batch().to_json()) == "batch"
    assert request.resolve(point=point, phase=phase.PREFILL, prediction=0) == (8, 2, 10, 20, 10)
    assert request.resolve(sc.ObservationPoint("any", [axis.unknown()]), phase.DECODE, 1) is None
    request.validate_actual(point=point, phase=phase.DECODE, prediction=3, actual=(8, 2, 1, 2, 13))

    error = failure_of(lambda: request.validate_actual(point, "decode", 3, (8, 2, 1, 2, 12)))
    assert isinstance(error, sc.CaptureError)
    assert (error.kind, error.axis) == (kind.EXTENT_MISMATCH, 4)
    assert failure_of(lambda: request.validate_actual(point, "decode", 3, (8,))).kind == kind.RANK_MISMATCH
    assert failure_of(lambda: request.resolve(point, "decode", 4)).kind == kind.INVALID_PREDICTION
    assert failure_of(lambda: sc.CaptureRequestShape(0, 1, 1)).kind == kind.INVALID_REQUEST
    vast = sc.CaptureRequestShape(2**63, 4, 1)
    assert failure_of(lambda: vast.resolve(point, "prefill", 0)).kind == kind.OVERFLOW


def use_manifests(directory):
    rows = {"dtype": "f32", "shape": ["batch", "prefix_tokens", 32]}
    identity = {"weights": "w", "engine": "e", "adapter": "a", "extra": {"rope_theta": "500000"}}
    source = {
        "version": 1,
        "label": "frozen",
        "batch": 2,
        "block_tokens": 16,
        "identity": identity | {"topology": {"tensor": {"size": 2, "rank": 1}}},
        "storage": {"kv_storage": "f16", "cache_type_k": "q8_0"},
        "tensors": [
            {"name": "key", "role": "key", "window": 5} | rows,
            {
                "name": "late",
                "role": "state",
                "dtype": "i32",
                "shape": [2],
                "presence": {"prefix_at_least": 9},
            },
            {"name": "spare", "role": "state", "dtype": "u8", "shape": [4], "presence": "optional"},
            {"name": "value", "role": "value"} | rows,
        ],
    }
    manifest = sc.Manifest(source=source)
    assert manifest.id == "e3a89310e6dffeac789e56be8938fa12c22f532932ce5c2dd462573ff0a04b5b"
    assert (manifest.label, manifest.batch, manifest.block_tokens) == ("frozen", 2, 16)
    (directory / "manifest.json").write_text(manifest.to_json())
    assert (
        sc.Manifest.load(path=directory / "manifest.json") == manifest == pickle.loads(pickle.dumps(manifest))
    )

    who, storage = manifest.identity, manifest.storage
    assert isinstance(who, sc.ManifestIdentity)
    assert (who.weights, who.engine, who.adapter, who.extra) == tuple(identity.values())
    place = who.topology["tensor"]
    assert (who.precision, place, place.size, place.rank) == (
        sc.ServePrecision(),
        sc.TopologyPlace(2, 1),
        2,
        1,
    )
    assert isinstance(storage, sc.ManifestStorage)
    assert (storage.kv_storage, storage.cache_type_k, storage.cache_type_v) == ("f16", "q8_0", None)
    assert (storage.transform, storage.max_error) == (False, 0)

    key, late, spare, value = manifest.tensors
    assert isinstance(key, sc.TensorSpec)
    assert (key.name, key.role, key.dtype, key.store, key.window) == ("key", "key", "f32", "q8_0", 5)
    assert key.shape[key.token_axis] == sc.StateTensorDimension.prefix_tokens()
    assert (late.due_at_tokens, spare.optional, value.allows_overflow) == (9, True, True)
    assert (manifest.tensor(name="value"), manifest.shape(name="key", tokens=10)) == (value, (2, 4, 32))
    size = manifest.size(tokens=10)
    assert (size.raw_bytes, size.stored_bytes) == (14 * 256 + 12, 4 * 68 + 10 * 128 + 12)
    assert manifest.peak_size(request=sc.CaptureRequestShape(2, 7, 4)) == size == sc.PayloadSize(*size)
    (difference,) = manifest.diff(other=sc.Manifest(source | {"batch": 3}))
    assert isinstance(difference, sc.ManifestDifference)
    assert (difference.field, difference.left, difference.right) == ("batch", "2", "3")


def manifest_of(weights, width=WIDTH):
    key = {"name": "key", "role": "key", "dtype": "f32", "shape": ["prefix_tokens", width]}
    return sc.Manifest({"version": 1, "block_tokens": 16, "identity": {"weights": weights}, "tensors": [key]})


def rows_of(first_row, end_row):
    return {"key": np.arange(first_row * WIDTH, end_row * WIDTH, dtype=np.float32).reshape(-1, WIDTH)}


def holds(hit, first_row, end_row, **options):
    key = np.zeros((end_row - first_row, WIDTH), np.float32)
    hit.read(tensors={"key": key}, **options)
    return np.array_equal(key, rows_of(first_row, end_row)["key"])


def put_and_look_up(client):
    manifest, other = manifest_of("rank 0"), manifest_of("rank 1")
    put = client.put(manifest=manifest, prompt=range(20), tensors=rows_of(0, 20), sync=True, timeout=PATIENCE)
    assert isinstance(put, sc.PutResult)
    assert (put.tokens, put.reused_tokens, put.exact_segments) == (20, 0, 0)
    assert put.sent_bytes == put.stored_bytes == 20 * WIDTH * 4
    assert failure_of(lambda: client.put(manifest, range(40), rows_of(30, 40))).code == "missing_prefix"
    assert client.put(manifest, range(40), rows_of(20, 40)).reused_tokens == 20

    match = client.probe(manifests=manifest, prompt=range(50), max_tokens=45, align=1, timeout=PATIENCE)
    assert isinstance(match, sc.Match)
    assert (match.tokens, match.matched_tokens, match.reason) == (40, 40, sc.StopReason.DIVERGED)
    assert (len(match.prefix_id), client.probe(other, range(50)).prefix_id) == (64, None)
    with client.lookup(
        manifests=manifest, prompt=range(50), max_tokens=39, align=4, lease=600, timeout=PATIENCE
    ) as hit:
        assert isinstance(hit, sc.Hit)
        assert (hit.tokens, hit.matched_tokens, hit.reason) == (36, 40, "complete")
        assert (hit.has_tensor(name="key", part=0), len(hit.prefix_id)) == (True, 64)
        assert holds(client.attach(lease_id=hit.lease_id, manifest=manifest, timeout=PATIENCE), 0, 36)

        done, pool = [], torch.zeros(2, 2, WIDTH)
        paged = {"key": sc.TensorView(array=pool, first_row=4, pages=[1, 0], rows=3)}
        hit.read(
            paged, part=0, begin_token=4, end_token=7, threads=2, on_tensor=done.append, timeout=PATIENCE
        )
        assert (done, (pool[:, :, 0] / WIDTH).tolist()) == (["key"], [[6, 0], [4, 5]])
        assert paged["key"].array is pool
        assert (paged["key"].first_row, paged["key"].pages, paged["key"].rows) == (4, [1, 0], 3)

        segments = []
        hit.read_stored(
            names=["key"], on_segment=segments.append, part=0, begin_token=0, end_token=16, timeout=PATIENCE
        )
        (segment,) = segments
        assert isinstance(segment, sc.StoredSegment)
        assert (segment.tensor, segment.first_row, segment.rows) == ("key", 0, 16)
        assert (segment.first_value, segment.values, segment.type) == (0, WIDTH, None)
        assert (segment.transform, segment.parameters) == (sc.Transform.NONE, b"")
        assert segment.data == rows_of(0, 16)["key"].tobytes()

    client.put(other, range(25), rows_of(1, 26))
    both = client.lookup([manifest, other], range(50))
    assert holds(both, 1, 26, part=1)
    both.release()
    assert failure_of(lambda: holds(both, 0, 25)).code == "lease_gone"


def key_by_salt_and_media(client):
    manifest, mark = manifest_of("media"), sc.MediaMark(position=4, length=3, digest=b"a cat")
    prompt = sc.Prompt(tokens=range(12), salt="tenant", marks=[mark])
    assert (len(prompt), prompt.tokens.shape, prompt.salt, prompt.marks) == (12, (1, 12), "tenant", (mark,))
    client.put(manifest, prompt, rows_of(0, 12))
    dog = sc.MediaMark(mark.position, mark.length, mark.digest.replace(b"cat", b"dog"))
    prompts = [prompt, sc.Prompt(range(12), "tenant", [dog]), sc.Prompt(range(12), "another", [mark])]
    assert [client.probe(manifest, each).tokens for each in prompts] == [12, 4, 0]


def put_in_steps_and_blocks(client):
    manifest = manifest_of("steps")
    client.begin_put(manifest, range(3)).close()
    with client.begin_put(
        manifest=manifest, prompt=range(10), offers={"key": 0}, sync=False, timeout=PATIENCE
    ) as put:
        assert isinstance(put, sc.Put)
        (rows,) = put.missing
        assert rows == sc.MissingRows("key", 0, 10) == (rows.name, rows.begin_row, rows.end_row)
        put.write(tensors=rows_of(0, 10), timeout=PATIENCE)
        assert put.commit(timeout=PATIENCE).tokens == 10
    assert holds(client.lookup(manifest, range(10)), 0, 10)

    tail = sc.KeyedBlock(key="b", tokens=5, tensors=rows_of(16, 21), parent="a")
    blocks, keys = [sc.KeyedBlock(tail.parent, 16, rows_of(0, 16)), tail], [b"a", tail.key, "c"]
    results = client.put_blocks(manifest=manifest, blocks=blocks, sync=True, timeout=PATIENCE)
    assert [result.tokens for result in results] == [16, 5]
    assert client.probe_blocks(manifest=manifest, keys=keys, timeout=PATIENCE) == [16, 5, 0]
    hits = client.get_blocks(manifest=manifest, keys=keys, lease=600, timeout=PATIENCE)
    assert (holds(hits[1], 16, 21), hits[2].tokens) == (True, 0)


def admit_and_capture(client):
    manifest, request = manifest_of("captured"), sc.CaptureRequestShape(1, 10, 3)
    wide, huge = manifest_of("wide", 4096), sc.CaptureRequestShape(1, 1_000_000, 1)
    taken = client.admit(manifest=manifest, request=request, timeout=PATIENCE)
    assert isinstance(taken, sc.Admission)
    assert (taken.admitted, taken.size.raw_bytes, taken.reason) == (True, 12 * WIDTH * 4, "")
    assert client.admit(wide, huge).fitting_tokens < huge.prompt_tokens

    queue = sc.CaptureQueue(client=client, max_bytes=1 << 20, max_puts=4)
    assert failure_of(lambda: queue.open(wide, huge)).code == "refused"
    queue.open(manifest, request).close()
    client.put(manifest, range(4), rows_of(0, 4))
    with queue.open(manifest=manifest, request=request, stored_tokens=4, timeout=PATIENCE) as capture:
        assert isinstance(capture, sc.Capture)
        capture.step(tokens=10, tensors=rows_of(4, 10))
        capture.step(11, rows_of(10, 11))
        assert capture.commit(prompt=range(11))
    assert queue.drain(timeout=PATIENCE)
    stats = queue.stats()
    assert isinstance(stats, sc.CaptureStats)
    assert (stats.admitted, stats.refused, stats.stored_puts, bool(stats.last_error)) == (2, 1, 1, True)
    assert stats.dropped_puts == stats.failed_puts == stats.queued_puts == stats.held_bytes == 0
    assert holds(client.lookup(manifest, range(11)), 0, 11)


def administer(daemon, client, directory):
    admin = sc.Admin(socket=daemon.admin_socket, timeout=PATIENCE)
    manifest = manifest_of("media")
    client.put(manifest, range(8), rows_of(0, 8))
    prefix = client.probe(manifest, range(8)).prefix_id
    assert admin.help(command="pin")["commands"][0]["name"] == "pin"
    assert (admin.status()["pid"], admin.stats()["capacity_bytes"]) == (daemon.pid, 256 << 20)
    assert admin.manifests(manifest=manifest, namespace="frozen")["manifests"][0]["id"] == manifest.id
    assert "first release" in [each["name"] for each in admin.clients(namespace="frozen")["clients"]]
    assert admin.config()["settings"]["eviction"] == "lru"
    assert admin.pin(prefix_id=prefix, max_tokens=8, duration=3600)["tokens"] == 8
    page = admin.list(manifest=manifest, namespace="frozen", pinned=True, limit=10, after=None)
    assert [each["id"] for each in page["prefixes"]] == [prefix]
    assert admin.unpin(prefix_id=prefix)["removed_pins"] == 1
    assert admin.evict(prefix_id=prefix)["removed_files"] == 1
    assert (admin.verify()["damaged_files"], admin.flush()["ok"]) == (0, True)
    assert admin.snapshot(directory=directory / "copy")["files"] > 0
    assert admin.set(key="eviction", value="default")["value"] == "default"
    assert admin.reload()["changed"] == ["eviction"]
    assert admin.drain()["draining"]
    assert failure_of(lambda: client.put(manifest, range(8), rows_of(0, 8))).code == "refused"
    assert not admin.resume()["draining"]
    assert "bucket" in str(failure_of(lambda: admin.gc(max_size="1G")))
    assert admin.clear(manifest=manifest, namespace="frozen", local=True)["removed_files"] == 1
    assert admin.evict(writer="first release")["removed_files"] > 0
    assert admin.clear(all=True)["ok"]


def use_transformers(client):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=100, pad_token_id=0, eos_token_id=None, **sizes)).eval()
    prompt = torch.arange(1, 41)[None]

    def generate(**options):
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, **options)

    expected = generate()
    cache = wrap(
        model=model,
        client=client,
        cache_type="f32",
        transform=False,
        max_error=None,
        identity={"steering": "none"},
        timeout=PATIENCE,
        always_restore=True,
        max_queued_bytes=1 << 20,
    ).statecache
    assert isinstance(cache, PrefixCache)
    for restored in (0, 39):
        assert torch.equal(generate(), expected)
        assert cache.drain(timeout=PATIENCE)
        assert isinstance(cache.last, Reuse)
        assert (cache.last.prompt_tokens, cache.last.restored_tokens) == ((40,), (restored,))
        cache.refresh()
    assert cache.stats().stored_puts > 0
    assert client.probe(cache.manifest, prompt).tokens == 40
    with cache.salted(salt="tenant"):
        generate()
    assert cache.last.restored_tokens == (0,)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generate(output_hidden_states=True, return_dict_in_generate=True)
    assert BypassWarning in [warning.category for warning in caught]
    assert cache.last.bypass
    cache.unwrap()
    assert not hasattr(model, "statecache")


def use_daemon(directory):
    daemon = sc.Daemon(
        directory=directory / "store", capacity="256MiB", start_timeout=PATIENCE, eviction="lru"
    )
    with daemon:
        client = daemon.client(namespace="frozen", name="first release", lookup_timeout=PATIENCE)
        put_and_look_up(client)
        key_by_salt_and_media(client)
        put_in_steps_and_blocks(client)
        admit_and_capture(client)
        use_transformers(client)
        assert (daemon.directory, bool(daemon.log)) == ((directory / "store").resolve(), True)
        daemon.stop()
        assert failure_of(lambda: client.probe(manifest_of("steps"), range(10))).code == "unavailable"
        daemon.start()
        (directory / "token").write_text("a token that this daemon doesn't ask for\n")
        again = sc.Client(
            address=daemon.address,
            namespace="frozen",
            name="second",
            lookup_timeout=PATIENCE,
            transfer_timeout=PATIENCE,
            token_file=directory / "token",
            tls_ca=None,
            tls_certificate=None,
            tls_key=None,
        )
        assert holds(again.lookup(manifest_of("steps"), range(10)), 0, 10)
        administer(daemon, client, directory)
        assert daemon.admin.shutdown()["pid"] == daemon.pid


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        use_words()
        use_values()
        use_capture_shapes()
        use_manifests(Path(scratch))
        use_daemon(Path(scratch))
    print("all checks held")
