"""The kernels give the bits of the CPU's decoder, whatever the layout."""

import json
import os
import random
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DTYPE_OF, assert_same_bits, manifest_of, random_values, rows

import statecache
from statecache import CacheQuantType, TensorView
from statecache.gpu import Transfers, _check, _kernels
from statecache.gpu._layout import Layout
from statecache.gpu._placement import Placer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
HERE = Path(__file__).parent
FLOATS = ("f16", "bf16", "f32")
GROUPED = [str(kind) for kind in CacheQuantType if kind.group_values > 1]


def transfers_with_kernels(device, **options):
    transfers = Transfers(device, use_kernels=True, **options)
    assert transfers.uses_kernels, _check.check_kernels(device)
    return transfers


def shared_vector(name):
    path = next(
        path for path in (HERE, HERE.parents[1] / "codec") if (path / "ggml-blocks.safetensors").exists()
    )
    content = (path / "ggml-blocks.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    begin, end = json.loads(content[8 : 8 + length])[name]["data_offsets"]
    return bytearray(content[8 + length + begin : 8 + length + end])


@pytest.mark.parametrize("kind", GROUPED)
@pytest.mark.parametrize("dtype", FLOATS)
def test_ggmls_own_blocks_decode_to_its_own_values(device, kind, dtype):
    stored, cache = shared_vector(kind), torch.empty(1, 256, 32, dtype=DTYPE_OF[dtype], device=device)
    table = np.array([0, 0, 256, 0, 32, CacheQuantType(kind).to_u8(), 0, 0], np.int64)
    placements = Placer(manifest_of(rows("k", "f32", 1)), device, is_written=True).for_restore(
        {"k": cache}, 256, range(256)
    )
    buffer = torch.frombuffer(stored + table.tobytes(), dtype=torch.uint8).to(device)
    Layout(placements, (), _kernels, device).decode(0, buffer, len(stored), 1)
    expected = torch.frombuffer(shared_vector(f"{kind}.decoded"), dtype=torch.float32)
    assert_same_bits(cache.flatten(), expected.to(cache.dtype))


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_every_half_and_the_edges_of_f32_convert_as_on_the_cpu(device, client, source, target):
    halves = torch.arange(1 << 16, dtype=torch.int32)
    ties = torch.tensor([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    words = (halves << 16) | ties[torch.randint(8, halves.shape, generator=torch.Generator().manual_seed(0))]
    values = (words if source == "f32" else halves.to(torch.int16)).view(DTYPE_OF[source]).view(1, 64, 1024)
    manifest = manifest_of(rows("k", source, 1, 1024))
    client.put(manifest, list(range(64)), {"k": values})
    ours, theirs = (
        torch.empty(values.shape, dtype=DTYPE_OF[target], device=each) for each in (device, "cpu")
    )
    with client.lookup(manifest, list(range(64))) as hit:
        hit.read({"k": theirs})
        transfers_with_kernels(device).restore(hit, {"k": ours})
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize("target", FLOATS)
def test_packed_rows_and_their_escapes_decode_as_on_the_cpu(device, client, target):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1, 41, 100, generator=generator).bfloat16()
    odd = values.view(torch.int16).flatten()[::29]
    odd.copy_(torch.randint(1 << 16, odd.shape, generator=generator).to(torch.int16))
    manifest = manifest_of(rows("k", "bf16", 1, 100))
    assert client.put(manifest, list(range(41)), {"k": values}).stored_bytes < 0.9 * values.nbytes
    ours, theirs = (torch.empty(1, 37, 100, dtype=DTYPE_OF[target], device=each) for each in (device, "cpu"))
    with client.lookup(manifest, list(range(37))) as hit:
        hit.read({"k": theirs})
        transfers_with_kernels(device).restore(hit, {"k": ours})
    assert_same_bits(ours, theirs)


def random_tensor(draw, name, tokens):
    dtype = draw.choice([*FLOATS * 4, "f64", "u8", "i32", "u32", "i64"])
    shape = [draw.choice([1, 2, 3, 8]) for _ in range(draw.choice([0, 1, 1, 1, 2]))] + [
        draw.choice([1, 7, 32, 40, 64])
    ]
    spec = {"name": name, "role": draw.choice(["key", "value", "rows", "rows", "state"]), "dtype": dtype}
    if spec["role"] == "state":
        shape[0] = draw.choice([shape[0], {"prefix_tokens_rem": 3}]) if len(shape) > 1 else shape[0]
    else:
        axis = draw.choice(["prefix_tokens"] * 4 + [{"prefix_tokens_div": 4}])
        shape.insert(draw.randrange(len(shape)), axis)
        if axis == "prefix_tokens" and draw.random() < 0.2:
            spec["window"] = draw.randint(2, tokens + 2)
    if "f" in dtype:
        spec["store"] = draw.choice(["exact", *map(str, CacheQuantType)])
    return spec | {"shape": shape}


def random_view(draw, spec, shape, wanted_rows):
    """Gives a function that makes it on a device, with the same bytes in and around it each time."""
    dtype = DTYPE_OF[draw.choice([spec.dtype, *FLOATS]) if "f" in spec.dtype else spec.dtype]
    shape, axis, fields = list(shape), spec.token_axis, {}
    if axis is not None:
        lead = min(wanted_rows.start, draw.choice([0, 0, 3]))
        fields["first_row"], shape[axis] = (
            wanted_rows.start - lead,
            lead + len(wanted_rows) + draw.choice([0, 2]),
        )
        if draw.random() < 0.6:
            page_rows = draw.choice([1, 4, 16])
            count = -(-shape[axis] // page_rows)
            fields["pages"], shape[axis] = draw.sample(range(count + 2), count), page_rows
            shape.insert(0, count + 2)
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.5 else list(range(len(shape)))
    memory = random_values([shape[each] + draw.choice([0, 0, 1]) for each in order], dtype)

    def make(device):
        whole = memory.clone().to(device)
        array = whole.permute([order.index(each) for each in range(len(shape))])[tuple(map(slice, shape))]
        return whole, TensorView(array, **fields)

    return make


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_is_restored_and_saved_as_the_cpu_does_it(device, client, seed):
    draw, tokens = random.Random(seed), random.Random(seed).randint(1, 90)
    torch.manual_seed(seed)
    tensors = [random_tensor(draw, f"t{number}", tokens) for number in range(draw.randint(1, 5))]
    is_lossy = any(each.get("store") in GROUPED for each in tensors)
    manifest = manifest_of(
        *tensors, block_tokens=draw.choice([16, 64]), storage={"transform": is_lossy and seed % 2 == 0}
    )
    prompt = list(range(tokens))
    state = {
        spec.name: random_values(manifest.shape(spec.name, tokens), DTYPE_OF[spec.dtype])
        for spec in manifest.tensors
    }
    client.put(manifest, prompt, state)

    begin, end = sorted(draw.choice([edge, draw.randint(0, tokens)]) for edge in (0, tokens))
    makers = {}
    for spec in manifest.tensors:
        shape, axis, wanted = manifest.shape(spec.name, tokens), spec.token_axis, range(0)
        if axis is not None:
            per_row = spec.shape[axis].n or 1
            first = max(begin // per_row, tokens // per_row - shape[axis])
            wanted = range(first, max(first, end // per_row))
        makers[spec.name] = random_view(draw, spec, shape, wanted)
    theirs = {name: make("cpu") for name, make in makers.items()}
    options = {"threads": draw.randint(1, 3), "buffer_bytes": draw.choice([2048, 20_000, 1 << 20])}
    with client.lookup(manifest, prompt) as hit:
        hit.read({name: view for name, (_, view) in theirs.items()}, begin_token=begin, end_token=end)
        for transfers in (
            transfers_with_kernels(device, **options),
            Transfers(device, use_kernels=False, **options),
        ):
            ours = {name: make(device) for name, make in makers.items()}
            transfers.restore(
                hit, {name: view for name, (_, view) in ours.items()}, begin_token=begin, end_token=end
            )
            for name, (whole, _) in ours.items():
                assert_same_bits(whole, theirs[name][0], (name, tensors, transfers.uses_kernels))
            assert_saved_whole(transfers, manifest, {name: view for name, (_, view) in ours.items()})


def assert_saved_whole(transfers, manifest, views):
    pieces = {name: [] for name in views}

    def write(given):
        for name, view in given.items():
            pieces[name].append((view.first_row, view.array.clone()))

    assert transfers.save(manifest, views, write)
    for name, view in views.items():
        axis, expected = manifest.tensor(name).token_axis, view.array.cpu()
        if view.pages:
            expected = torch.cat([expected[page] for page in view.pages], axis)
        if view.pages != [] and expected.numel():
            assert_same_bits(torch.cat([array for _, array in pieces[name]], axis or 0), expected, name)
            assert pieces[name][0][0] == view.first_row


def test_a_chat_of_many_short_turns_fits_the_buffers(device, client):
    """Each turn is a segment of its own, and one that the type can't hold is exact."""
    manifest = manifest_of(rows("k", "f16", 1, 8, store="q4_0"), storage={"transform": True})
    state = random_values((1, 60, 8), torch.float16)
    state[0, ::7, 3] = torch.inf
    for tokens in range(1, 61):
        client.put(manifest, list(range(tokens)), {"k": state[:, :tokens]})
    ours, theirs = torch.empty_like(state, device=device), torch.empty_like(state)
    with client.lookup(manifest, list(range(60))) as hit:
        hit.read({"k": theirs})
        transfers_with_kernels(device, buffer_bytes=1024).restore(hit, {"k": ours})
    assert_same_bits(ours, theirs)


def test_a_row_of_several_segments(device, client):
    manifest = manifest_of(
        {"name": "s", "role": "state", "dtype": "f32", "shape": [3, 50_001], "store": "q8_0"}
    )
    client.put(manifest, [1], {"s": torch.randn(3, 50_001)})
    ours, theirs, segments = torch.empty(50_001, 3, device=device).T, torch.empty(3, 50_001), []
    with client.lookup(manifest, [1]) as hit:
        hit.read_stored(["s"], segments.append)
        hit.read({"s": theirs})
        transfers_with_kernels(device).restore(hit, {"s": ours})
    assert len(segments) > 1
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize("fault", ["a wrong bit", "no Triton"])
def test_kernels_that_fail_their_check_are_not_used(device, client, monkeypatch, caplog, fault):
    if fault == "no Triton":
        monkeypatch.delattr(statecache.gpu, "_kernels")
        monkeypatch.delitem(sys.modules, "statecache.gpu._kernels")
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        decode = Layout.decode

        def decode_wrongly(self, *arguments):
            decode(self, *arguments)
            self._placements[0].pool[self._placements[0].pages[-1], 0, 0].view(torch.uint8)[0] ^= 1

        monkeypatch.setattr(Layout, "decode", decode_wrongly)
    monkeypatch.setattr(statecache.gpu._transfers, "working_kernels", _check.working_kernels.__wrapped__)
    transfers, manifest = Transfers(device, use_kernels=True), manifest_of(rows("k"))
    assert not transfers.uses_kernels
    (line,) = caplog.messages
    assert ("triton" if fault == "no Triton" else "gives other bits than on the CPU") in line

    state, cache = (
        random_values((2, 9, 32), torch.float16),
        torch.empty(2, 9, 32, dtype=torch.float16, device=device),
    )
    client.put(manifest, list(range(9)), {"k": state})
    with client.lookup(manifest, list(range(9))) as hit:
        transfers.restore(hit, {"k": cache})
    assert_same_bits(cache, state)


@pytest.mark.parametrize("architecture", [80, 90])
def test_they_compile_for_a_gpu_without_fused_multiplies(tmp_path, architecture):
    """In a process of its own, where Triton doesn't interpret."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, HERE / "compile_kernels.py", str(architecture)]
    result = subprocess.run(
        command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.count("compiled")) == (0, 10), result.stderr[-3000:]
