import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from support import DENSE, PAIR, fails, invalid, manifest_of, restore, rows

import statecache as sc

DTYPES = {
    "f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16",
    "i32": "int32", "u32": "uint32", "i64": "int64", "u8": "uint8",
}  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_crosses_between_numpy_and_torch_bit_for_bit(client, dtype):
    manifest = manifest_of(dtype)
    kind = np.dtype(ml_dtypes.bfloat16 if dtype == "bf16" else DTYPES[dtype])
    bits = np.random.default_rng(0).bytes(2 * 300 * 32 * kind.itemsize)
    source = np.frombuffer(bits, kind).reshape(1, 2, 300, 32)
    client.put(manifest, range(300), {"k": source})
    tensor = torch.empty(source.shape, dtype=getattr(torch, DTYPES[dtype]))
    client.lookup(manifest, range(300)).read({"k": tensor})
    assert tensor.view(torch.uint8).numpy().tobytes() == bits

    client.put(manifest, range(1, 301), {"k": tensor})
    array = np.empty_like(source)
    client.lookup(manifest, range(1, 301)).read({"k": array})
    assert array.tobytes() == bits


LAYOUTS = {
    "tokens first": lambda: np.zeros((1, 40, 2, 32), np.float32).transpose(0, 2, 1, 3),
    "reversed": lambda: np.zeros((1, 2, 40, 32), np.float32)[:, ::-1, ::-1, ::-1],
    "unaligned": lambda: np.zeros(10241, np.uint8)[1:].view(np.float32).reshape(1, 2, 40, 32),
    "torch transposed": lambda: torch.zeros(1, 32, 40, 2).transpose(1, 3),
    "torch sliced": lambda: torch.zeros(3, 2, 100, 64)[1:2, :, 10:90:2, 1::2],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strided_sources_and_buffers(client, layout):
    source, buffer = layout(), layout()
    np.asarray(source)[...] = rows(40)
    client.put(DENSE, range(40), {"k": source})
    assert np.array_equal(restore(client, range(40)), rows(40))
    client.lookup(DENSE, range(40)).read({"k": buffer})
    assert np.array_equal(buffer, rows(40))


def test_sources_may_require_grad_or_be_broadcast(client):
    source = torch.ones(1, 1, 1, 32, requires_grad=True).mul(3).expand(1, 2, 9, 32)
    client.put(DENSE, range(9), {"k": source})
    assert (restore(client, range(9)) == 3).all()


def test_nothing_is_copied(client):
    source = rows(16384)[:, :, ::2]
    buffer = np.empty_like(source)
    tensors = [torch.from_numpy(array) for array in (source, buffer)]
    tokens = np.arange(8192)
    tracemalloc.start()
    client.put(DENSE, tokens, {"k": source})
    client.lookup(DENSE, tokens).read({"k": buffer})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.nbytes / 4
    assert np.array_equal(buffer, source)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        client.put(DENSE, tokens + 1, {"k": tensors[0]})
        client.lookup(DENSE, tokens).read({"k": tensors[1]})
    assert all(event.cpu_memory_usage == 0 for event in profile.events())


def test_a_range_is_converted_and_leaves_other_rows_alone(client):
    client.put(DENSE, range(40), {"k": rows(40)})
    buffer = torch.zeros(1, 2, 50, 32, dtype=torch.bfloat16)
    client.lookup(DENSE, range(40)).read(
        {"k": sc.TensorView(buffer, first_row=0)}, begin_token=5, end_token=20
    )
    expected = torch.zeros_like(buffer)
    expected[:, :, 5:20] = torch.from_numpy(rows(40))[:, :, 5:20]
    assert torch.equal(buffer, expected)


@pytest.fixture(params=["host", "staged on the host", "cuda"])
def place(request, monkeypatch):
    """Staging runs without a device too: cpu() then makes the copy that a transfer would."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        return "cuda"
    if request.param != "host":
        monkeypatch.setattr(sc._arrays, "is_on_device", sc._arrays.is_torch)
        monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
    return "cpu"


def test_whole_and_partly_filled_tensors(client, place):
    source = torch.from_numpy(rows(40)).to(place)
    client.put(PAIR, range(40), {"k": source, "v": -source})
    buffers = {"k": torch.ones_like(source), "v": torch.ones(1, 2, 50, 32, device=place)}
    seen = {}
    client.lookup(PAIR, range(40)).read(
        buffers, on_tensor=lambda name: seen.update({name: buffers[name].clone()})
    )
    assert torch.equal(seen["k"], source)
    assert torch.equal(seen["v"][:, :, :40], -source)
    assert (seen["v"][:, :, 40:] == 1).all()


def test_pages(client, place):
    pool = torch.randn(6, 1, 16, 2, 32, device=place).transpose(2, 3)
    view = sc.TensorView(pool, pages=[4, 0, 2], rows=40)
    client.put(PAIR, range(40), {"k": view, "v": view})
    expected = torch.cat([pool[4], pool[0], pool[2]], dim=2)[:, :, :40]
    assert np.array_equal(restore(client, range(40), PAIR), expected.cpu())
    target = torch.zeros(7, 1, 2, 16, 32, device=place)
    pages = {"k": [5, 1, 3], "v": [0, 2, 4]}
    client.lookup(PAIR, range(40)).read({name: sc.TensorView(target, pages=pages[name]) for name in pages})
    for listed in pages.values():
        assert torch.equal(torch.cat(list(target[listed]), dim=2)[:, :, :40], expected)
    assert not target[6].any()


POOL = np.zeros((3, 1, 2, 4, 32), np.float32)
BAD_BUFFERS = {
    "read-only": lambda: np.frombuffer(rows(8).tobytes(), np.float32).reshape(1, 2, 8, 32),
    "don't overlap": lambda: np.lib.stride_tricks.as_strided(rows(8), strides=(0, 1024, 64, 4)),
    "elements that don't": lambda: torch.zeros(32).expand(1, 2, 8, 32),
    "requires grad": lambda: torch.zeros(1, 2, 8, 32, requires_grad=True),
    "without data": lambda: torch.zeros(1, 2, 8, 32, device="meta"),
    "sparse": lambda: torch.zeros(1, 2, 8, 32).to_sparse(),
    "is a list": lambda: [1.0],
    "dtype is >f4": lambda: rows(8).astype(">f4"),
    "dtype is i32": lambda: rows(8).astype(np.int32),
    "multiples of 4": lambda: np.zeros((1, 2, 8, 32), "f4,u1")["f0"],
    "room for rows": lambda: rows(7),
    "rank": lambda: rows(8)[0],
    "page 3": lambda: sc.TensorView(POOL, pages=[0, 3]),
    "page twice": lambda: sc.TensorView(POOL, pages=[1, 1]),
    "rows is 9": lambda: sc.TensorView(POOL, pages=[0, 1], rows=9),
}


@pytest.mark.parametrize("message", BAD_BUFFERS)
def test_bad_buffers_are_refused(client, message):
    client.put(DENSE, range(8), {"k": rows(8)})
    with invalid(message):
        client.lookup(DENSE, range(8)).read({"k": BAD_BUFFERS[message]()})


def test_buffers_may_interleave_but_not_overlap(client):
    client.put(PAIR, range(8), {"k": rows(8), "v": rows(8, 1)})
    both = np.zeros((1, 2, 8, 64), np.float32)
    with client.lookup(PAIR, range(8)) as hit:
        with invalid("overlaps"):
            hit.read({"k": both[..., :32], "v": torch.from_numpy(both)[..., 31:63]})
        hit.read({"k": both[..., :32], "v": both[..., 32:]})
    assert np.array_equal(both, np.concatenate([rows(8), rows(8, 1)], axis=3))
    with fails("lease_gone"):
        hit.read({"k": rows(8)})
