import json
import pickle
from pathlib import Path

import pytest
from support import DENSE, invalid, manifest_of

import statecache as sc

CONFIG = Path(__file__).parents[3] / "config"


@pytest.mark.parametrize("name", ["dense", "hybrid", "pooled", "sliding-window"])
def test_a_manifest_is_a_value(name, tmp_path):
    text = (CONFIG / f"{name}.json").read_text()
    (tmp_path / "m.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    manifest = sc.Manifest(text)
    copies = [
        sc.Manifest(json.loads(text)),
        sc.Manifest.load(tmp_path / "m.json"),
        pickle.loads(pickle.dumps(manifest)),
    ]
    assert {manifest, *copies} == {sc.Manifest(manifest.to_json())}
    assert all(copy.tensors == manifest.tensors and copy.identity == manifest.identity for copy in copies)
    assert manifest != DENSE


def test_a_manifest_describes_its_tensors():
    axes = [sc.StateTensorDimension.prefix_tokens(), 32]
    window = {"name": "w", "role": sc.Role.VALUE, "dtype": "f16", "shape": axes, "window": 5}
    manifest = manifest_of(more=[window], storage={"cache_type_v": "q8_0"}, label="mine")
    spec = manifest.tensor("w")
    assert (spec.role, spec.dtype, spec.window, spec.store, spec.token_axis) == ("value", "f16", 5, "q8_0", 0)
    assert (manifest.label, manifest.batch, manifest.storage.cache_type_v) == ("mine", 1, "q8_0")
    assert manifest.shape("w", 10) == (4, 32)
    assert (
        manifest.size(10) == manifest.peak_size(sc.CaptureRequestShape(1, 8, 3)) == (2560 + 256, 2560 + 136)
    )
    assert DENSE.diff(manifest_of(batch=2)) == [("batch", "1", "2")]


def test_bad_manifests(tmp_path):
    with invalid("did you mean"):
        manifest_of("f33")
    with invalid("JSON"):
        manifest_of(label=object())
    with invalid("absent.json"):
        sc.Manifest.load(tmp_path / "absent.json")


def test_dimensions_and_cache_types():
    assert sc.StateTensorDimension.prefix_tokens_div(4).extent(1, 11) == 2
    assert sc.StateTensorDimension.prefix_tokens_rem(4).extent(1, 11) == 3
    with invalid():
        sc.StateTensorDimension.fixed(0)
    assert [kind.to_u8() for kind in sc.CacheQuantType] == list(range(9))
    assert sc.CacheQuantType("Iq4Nl").next() == "f32" == sc.CacheQuantType.F16.prev()
    assert sc.CacheQuantType.Q4_0.row_bytes(33) == 36
    assert sc.KvStorage("Exact") is sc.KvStorage.EXACT
    with invalid("q9"):
        sc.CacheQuantType("q9")


def test_precision():
    rule = {"match": "*.mlp.*", "weight": "NVFP4/g16", "activation": "fp8/token"}
    precision = sc.ServePrecision({"policy": {"engine": [rule]}})
    assert precision.formats_for("a.mlp.up") == sc.LinearFormats("nvfp4/G16", "fp8/token")
    assert precision.formats_for("lm_head") is None
    assert precision != sc.ServePrecision()
    manifest = manifest_of(identity={"weights": "w", "precision": precision})
    assert manifest.identity.precision == pickle.loads(pickle.dumps(precision))


def test_capture_shapes():
    request = sc.CaptureRequestShape(2, 10, 4)
    point = sc.ObservationPoint("scores", ["token_rows", sc.ObservationAxis.context(), 8])
    assert request.resolve(point, sc.CapturePhase.PREFILL, 0) == (20, 10, 8)
    assert request.resolve(sc.ObservationPoint("any"), "decode", 1) is None
    request.validate_actual(point, "decode", 3, (2, 13, 8))
    with pytest.raises(sc.CaptureError) as caught:
        request.validate_actual(point, "decode", 3, (2, 12, 8))
    assert (caught.value.kind, caught.value.axis) == ("extent_mismatch", 1)
    with pytest.raises(sc.CaptureError) as caught:
        request.resolve(point, "decode", 4)
    assert caught.value.kind == "invalid_prediction"
    with invalid("prompt_tokens"):
        sc.CaptureRequestShape(1, 0, 1)
