"""Packed bf16, which is compressed further in the bucket."""

import pytest
import torch
from states import BLOCK, ROWS, manifest_of, text

TOKENS = 3 * BLOCK + 20
MANIFEST = manifest_of(
    "bf16", tensors=[{"name": "k", **ROWS, "dtype": "bf16", "shape": ["prefix_tokens", 1000]}]
)
STATE = torch.randn(TOKENS, 1000, generator=torch.Generator().manual_seed(1)).bfloat16()
STATE[5, 5] = float("nan")


def upload(fleet, **settings):
    writer = fleet.node(**settings)
    writer.client(name="writer").put(MANIFEST, text(TOKENS), {"k": STATE})
    writer.settle()
    return writer


def restored_tokens(node):
    with node.client().lookup(MANIFEST, text(TOKENS)) as hit:
        rows = torch.zeros(hit.tokens, 1000, dtype=torch.bfloat16)
        if hit.tokens:
            hit.read({"k": rows})
        assert torch.equal(rows.view(torch.int16), STATE[: hit.tokens].view(torch.int16))
        return hit.tokens


@pytest.mark.parametrize(("packing", "version", "most"), [("on", 2, 0.69), ("off", 1, 1.01)])
def test_it_is_a_hit_whatever_the_readers_setting(fleet, packing, version, most):
    upload(fleet, packing=packing)
    objects = [fleet.server.get(key) for key in (*fleet.objects("b"), *fleet.objects("c"))]
    assert {content[4] for content in objects} == {version}
    assert sum(map(len, objects)) < most * 2 * STATE.numel()
    assert [restored_tokens(fleet.node(packing=setting)) for setting in ("on", "off")] == [TOKENS] * 2


def test_damage_in_any_part_is_a_shorter_hit(fleet):
    upload(fleet)
    (key,) = fleet.objects("c")
    whole = fleet.server.get(key)
    codes = whole.index(b"\x28\xb5\x2f\xfd")  # how a Zstandard frame starts
    places = (codes - 100, codes - 4, codes - 1, codes, codes + 100, len(whole) - 1)
    flipped = [whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :] for place in places]
    for damaged in (*flipped, whole[: codes + 100], whole + b"more"):
        fleet.server.put(key, damaged)
        reader = fleet.node()
        assert restored_tokens(reader) == 3 * BLOCK
        assert reader.stat("s3_damaged_objects") == 1
        reader.stop()


def test_an_eviction_of_its_writer_removes_it(fleet):
    assert upload(fleet).admin.evict(writer="writer")["bucket"]["removed_objects"] == 4
