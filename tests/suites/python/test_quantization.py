"""The transform and max_error, through the daemon and the command line."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import manifest_of, rows

import statecache as sc

TRANSFORMED = manifest_of(storage={"cache_type_k": "q8_0", "transform": True})
BOUNDED = manifest_of(storage={"max_error": 0.02, "transform": True})
STATE = {"name": "s", "role": "state", "dtype": "f32", "shape": [64]}


def keys(tokens):
    values = rows(tokens)
    values[..., 3] += 30
    return values


def read(client, manifest, tokens):
    values = np.empty((1, 2, tokens, 32), np.float32)
    client.lookup(manifest, range(tokens)).read({"k": values})
    return values


def segments(client, manifest, tokens, **options):
    found = []
    client.lookup(manifest, range(tokens)).read_stored(["k"], found.append, **options)
    return found


@pytest.mark.parametrize("manifest", [TRANSFORMED, BOUNDED])
def test_cuts_and_extensions_quantize_nothing_twice(client, manifest):
    values = keys(300)
    client.put(manifest, range(100), {"k": values[:, :, :100]})
    first = read(client, manifest, 100)
    assert client.put(manifest, range(300), {"k": values}).reused_tokens == 100
    whole = read(client, manifest, 300)
    assert np.array_equal(whole[:, :, :100], first)
    assert np.array_equal(whole[:, :, 0], values[:, :, 0])
    assert 0 < np.linalg.norm(whole - values) / np.linalg.norm(values) <= 0.02
    for tokens in (1, 2, 37, 101, 257):
        assert np.array_equal(read(client, manifest, tokens), whole[:, :, :tokens])


def test_stored_segments_decode_as_documented(client):
    stored = client.put(TRANSFORMED, range(256), {"k": keys(256)})
    assert (stored.stored_bytes, stored.exact_segments) == (TRANSFORMED.size(256).stored_bytes, 0)
    (segment,) = segments(client, TRANSFORMED, 50, begin_token=20)
    assert (segment.first_row, segment.rows, segment.transform) == (20, 30, "centered")
    groups = np.frombuffer(segment.data, [("scale", "f2"), ("codes", "i1", 32)])
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)]) / 32**0.5
    means = (np.frombuffer(segment.parameters, "u2").astype("u4") << 16).view("f4")
    decoded = (groups["scale"][:, None].astype("f4") * groups["codes"] @ hadamard).reshape(30, 64) + means
    expected = read(client, TRANSFORMED, 50)[0, :, 20:].transpose(1, 0, 2).reshape(30, 64)
    assert np.allclose(decoded, expected, atol=1e-4)


def test_stats_show_types_error_and_savings(daemon):
    manifest = manifest_of(names=("k", "v"), storage={"max_error": 0.02})
    broken = rows(64)
    broken[0, 0, 5, 5] = np.inf
    stored = daemon.client().put(manifest, range(64), {"k": rows(64), "v": broken})
    assert stored.stored_bytes < manifest.size(64).stored_bytes == manifest.size(64).raw_bytes
    stats = daemon.admin.stats()
    assert stats["put_types"] == {
        "q8_0": {"segments": 1, "stored_bytes": 64 * 68},
        "exact": {"segments": 1, "stored_bytes": 64 * 256},
    }
    assert stats["saved_bytes"] == 64 * (256 - 68)
    assert 0.004 < stats["put_error"]["worst"] < 0.007


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, ("q4_0", True, 0.1)),
        ({"store": "exact"}, (None, False, 0)),
        ({"store": "q8_0", "transform": False}, ("q8_0", False, 0.1)),
        ({"max_error": None}, ("f16", False, 0)),
        ({"max_error": 0.01}, ("q4_0", True, 0.01)),
    ],
)
def test_a_tensor_overrides_the_section(own, expected):
    tensor = {"name": "r", "role": "rows", "dtype": "f32", "shape": ["prefix_tokens", 32], **own}
    storage = {"kv_storage": "f16", "max_error": 0.1, "transform": True}
    manifest = manifest_of(more=[tensor, STATE], storage=storage)
    spec = manifest.tensor("r")
    assert (spec.store, spec.transform, spec.max_error) == expected
    assert manifest.tensor("s").store is None
    assert sc.Manifest(manifest.to_json()) == manifest
    inheriting = {name: value for name, value in tensor.items() if name not in own}
    other = manifest_of(more=[inheriting, STATE], storage=storage)
    assert (manifest != other) == bool(manifest.diff(other)) == bool(own)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"transform": True}, "transform needs"),
        ({"transform": "yes"}, "true or false"),
        ({"max_error": 5}, "to 0.5"),
        ({"max_error": 0.1, "store": "exact"}, "max_error can't apply"),
        ({"max_error": 0.1, "dtype": "u8"}, "max_error can't apply"),
    ],
)
def test_fields_that_cannot_apply(own, message):
    with pytest.raises(sc.InvalidArgumentError, match=message):
        manifest_of(more=[STATE | own])


def test_defaults_leave_the_id_alone():
    assert manifest_of(storage={"transform": False, "max_error": None}) == manifest_of()


def test_the_quality_command_agrees_with_the_daemon(client, tmp_path):
    def quality(tensors):
        save_file(tensors, tmp_path / "sample")
        command = ["quality", "--manifest", tmp_path / "manifest", "--input", tmp_path / "sample", "--json"]
        program = Path(sc.__file__).parent / "bin" / "statecache"
        return json.loads(subprocess.run([program, *command], capture_output=True, check=False).stdout)

    (tmp_path / "manifest").write_text(BOUNDED.to_json())
    values = keys(300)
    own, *types = quality({"k": values})["types"]
    assert own["stored_bytes"] == client.put(BOUNDED, range(300), {"k": values}).stored_bytes
    error = np.linalg.norm(read(client, BOUNDED, 300) - values) / np.linalg.norm(values)
    assert own["worst_tensors"] == [{"name": "k", "error": pytest.approx(error, rel=1e-3)}]
    errors = {(each["type"], each["transform"]): each["error"] for each in types}
    assert len(errors) == 15
    assert errors["q4_0", True] < errors["q4_0", False] / 2
    assert "axis 1 is 1; expected 2" in quality({"k": values[:, :1]})["error"]
    assert "NaN" in quality({"k": values * np.nan})["error"]
