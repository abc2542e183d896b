import contextlib
import itertools
import pickle

import numpy as np
import pytest
import torch
from support import DENSE, HYBRID, PAIR, fails, invalid, manifest_of, restore, rows, run_script

import statecache as sc
from statecache import _arrays, _overlap


def test_import_leaves_torch_alone():
    assert run_script("assert 'torch' not in sys.modules").returncode == 0


def test_lookups(client):
    assert client.probe(DENSE, [1]).reason == "unknown_manifest"
    assert client.put(DENSE, list(range(300)), {"k": rows(300)}).sent_bytes == rows(300).nbytes
    for prompt in (np.arange(300, dtype=np.int16), torch.arange(300)[None], sc.Prompt(tuple(range(300)))):
        assert client.probe(DENSE, prompt).tokens == 300
    hit = client.lookup(DENSE, [*range(100), 7], align=16)
    assert (hit.tokens, hit.matched_tokens) == (96, 100)
    assert client.lookup(DENSE, range(300), max_tokens=299).tokens == 299
    assert client.probe(DENSE, sc.Prompt(range(300), salt="other")).tokens == 0
    assert client.probe(DENSE, sc.Prompt(range(300), marks=[sc.MediaMark(20, 5, b"\xff")])).tokens == 20
    assert client.probe(DENSE, np.arange(100_000)).tokens == 300


def test_parts_and_attach(client):
    client.put(DENSE, range(30), {"k": rows(30)})
    client.put(HYBRID, range(20), {"k": rows(20, 1), "s": np.ones(4, np.float32)})
    with client.lookup([DENSE, HYBRID], range(30)) as hit:
        assert (hit.tokens, hit.has_tensor("s"), hit.has_tensor("s", part=1)) == (20, False, True)
        first, second = rows(20, 9), rows(20, 9)
        hit.read({"k": second}, part=1)
        client.attach(hit.lease_id, DENSE).read({"k": first})
    assert np.array_equal(first, rows(30)[:, :, :20])
    assert np.array_equal(second, rows(20, 1))


def test_a_put_in_steps(client):
    with client.begin_put(PAIR, range(9)) as abandoned:
        abandoned.write({"k": rows(9)})
    with invalid("closed"):
        abandoned.commit()
    with client.begin_put(PAIR, range(9)) as put:
        assert put.missing == (("k", 0, 9), ("v", 0, 9))
        put.write({"v": rows(9, 1)})
        put.write({"k": rows(9)})
        assert client.probe(PAIR, range(9)).tokens == 0
        assert put.commit().tokens == 9
    assert np.array_equal(restore(client, range(9), PAIR, "v"), rows(9, 1))
    with fails("missing_prefix"):
        client.begin_put(PAIR, range(20), {"k": 15, "v": 15})


def test_stored_segments(client):
    manifest = manifest_of(storage={"cache_type_k": sc.CacheQuantType.Q8_0})
    client.put(manifest, range(9), {"k": rows(9)})
    segments = []
    client.lookup(manifest, range(9)).read_stored(["k"], segments.append)
    assert {segment.type for segment in segments} == {"q8_0"}
    assert sum(len(segment.data) for segment in segments) == 9 * sc.CacheQuantType.Q8_0.row_bytes(64)


def test_callbacks_come_in_order_and_their_exceptions_come_back(client):
    names = [f"t{index}" for index in range(6)]
    manifest = manifest_of(names=names)
    client.put(manifest, range(5000), dict.fromkeys(names, rows(5000)))
    buffers = {name: rows(5000, 1) for name in reversed(names)}
    hit, seen = client.lookup(manifest, range(5000)), []
    hit.read(buffers, threads=3, on_tensor=seen.append)
    assert seen == names[::-1]
    with pytest.raises(KeyError, match="t5"):
        hit.read(buffers, threads=3, on_tensor={}.__getitem__)
    with pytest.raises(ZeroDivisionError):
        client.lookup(manifest, range(5000)).read_stored(names, lambda _: 1 / 0)


def test_admission(client):
    assert client.admit(DENSE, sc.CaptureRequestShape(1, 10, 3)) == sc.Admission(True, (3072, 3072), 12, "")
    assert not client.admit(DENSE, sc.CaptureRequestShape(1, 8_000_000, 1)).admitted


def test_an_absent_daemon(tmp_path):
    with pytest.raises(sc.Error) as caught:
        sc.Client(tmp_path / "absent").probe(DENSE, [1])
    assert pickle.loads(pickle.dumps(caught.value)).code == "unavailable"


BAD_CALLS = {
    "tokens is -1": lambda client: client.probe(DENSE, [1, -1]),
    "tokens is 4294967296": lambda client: client.probe(DENSE, [2**32]),
    r"tokens is \[1.5": lambda client: client.probe(DENSE, [1.5]),
    "tokens is 'hello'": lambda client: client.probe(DENSE, "hello"),
    "one length": lambda client: client.probe(DENSE, [[1], [1, 2]]),
    "a Manifest": lambda client: client.lookup({}, [1]),
    "max_tokens is -1": lambda client: client.lookup(DENSE, [1], max_tokens=-1),
    "timeout is nan": lambda client: client.lookup(DENSE, [1], timeout=float("nan")),
    "align": lambda client: client.lookup(DENSE, [1], align=0),
    "a miss": lambda client: client.lookup(DENSE, [1]).read({"k": rows(1)}),
    "3 bytes": lambda client: client.attach(b"abc", DENSE),
    "a dict": lambda client: client.put(DENSE, [1], [rows(1)]),
    "'kk'": lambda client: client.put(DENSE, [1], {"kk": rows(1)}),
    "valid Unicode": lambda client: client.put(DENSE, [1], {"\ud800": rows(1)}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(client, message):
    with invalid(message):
        BAD_CALLS[message](client)


def test_many_blocks_are_read_in_one_call(client):
    values = [rows(256, seed) for seed in range(3)]
    client.put_blocks(DENSE, [sc.KeyedBlock(str(key), 256, {"k": each}) for key, each in enumerate(values)])
    hits = client.get_blocks(DENSE, ["0", "1", "2"])
    pool = np.zeros_like(values)
    client.read_blocks(((hit, {"k": page}) for hit, page in zip(hits, pool, strict=True)), threads=2)
    np.testing.assert_array_equal(pool, values)

    def read_into(*pages):
        views = [{"k": sc.TensorView(pool, pages=[page])} for page in pages]
        client.read_blocks(zip(hits, views, strict=True))

    read_into(2, 1, 0)
    np.testing.assert_array_equal(pool[::-1], values)
    with invalid("overlaps"):
        read_into(2, 1, 2)
    with invalid("overlaps"):
        client.read_blocks((hit, {"k": pool[0]}) for hit in hits)
    with invalid("a pair of a Hit"):
        client.read_blocks(hits)
    with invalid("block 0: the lookup was a miss"):
        client.read_blocks([(client.get_blocks(DENSE, ["absent"])[0], {"k": pool[0]})])


def test_slices_of_one_array_are_told_apart_without_comparing_each_pair(monkeypatch):
    def check(arrays):
        _overlap.refuse_overlap(_overlap.Target("k", _arrays.memory_of("k", each), None) for each in arrays)

    random = np.random.default_rng(1)
    cache = np.zeros((2, 4, 64, 8), "f2")

    def some(extent):
        begin = random.integers(extent)
        return slice(begin, begin + random.integers(1, 9), random.choice([1, 1, 2]))

    for _ in range(2000):
        arrays = [cache[:, some(4), some(64), :: random.choice([1, 1, -1, 2])] for _ in range(3)]
        overlaps = any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))
        with invalid("overlaps") if overlaps else contextlib.nullcontext():
            check(arrays)
    monkeypatch.delattr(_overlap, "_share_memory")
    check(np.split(cache, 16, axis=2))


def test_keyed_blocks(client):
    blocks = [sc.KeyedBlock("a", 256, {"k": rows(256)}), sc.KeyedBlock(b"\xff", 9, {"k": rows(9, 1)}, "a")]
    assert [result.tokens for result in client.put_blocks(DENSE, blocks)] == [256, 9]
    assert client.probe_blocks(DENSE, [b"\xff", "b", b"a"]) == [9, 0, 256]
    absent, short = client.get_blocks(DENSE, ["b", b"\xff"])
    buffer = np.empty_like(rows(9))
    short.read({"k": buffer})
    assert absent.tokens == 0
    np.testing.assert_array_equal(buffer, rows(9, 1))
    with invalid("keys"):
        client.probe_blocks(DENSE, "a")
