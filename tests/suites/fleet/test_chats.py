"""A chat of short turns takes little more room in the bucket than in the store."""

import pytest
from states import BLOCK, HYBRID, KINDS, ROWS, STATE, manifest_of, put, restore, text

WIDE_WINDOW = manifest_of(
    "wide window", tensors=[{"name": "w", **ROWS, "shape": ["prefix_tokens", 128], "window": 256}]
)
LARGE_STATE = manifest_of("large state", {"name": "s", **STATE, "shape": [1, 8192]})
MODELS = {kind: KINDS[kind] for kind in ("dense", "hybrid", "windowed")}
MODELS |= {"wide window": WIDE_WINDOW, "large state": LARGE_STATE}


@pytest.mark.parametrize("kind", MODELS)
def test_400_short_turns_hold_at_most_twice_their_local_bytes(fleet, kind):
    manifest, node, prompt = MODELS[kind], fleet.node(), text(2000)
    client = node.client()
    for length in range(5, len(prompt) + 1, 5):
        put(client, prompt[:length], manifest)
    node.settle(120)
    assert sum(fleet.objects().values()) <= 2 * node.stat("stored_bytes")
    assert node.stat("s3_dropped_uploads") == 0
    assert restore(fleet.node().client(), text(2100), manifest) == 2000


@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed"])
def test_another_machine_replaces_a_turn(fleet, kind):
    manifest, nodes = KINDS[kind], [fleet.node(s3_min_tokens=1, time_to_live="1h") for _ in range(2)]
    stored = 0
    for turn, length in enumerate(range(200, 250, 5)):
        node = nodes[turn % 2]
        assert restore(node.client(), text(length), manifest) == stored
        put(node.client(), text(length), manifest)
        node.settle()
        stored = length
    assert sorted(int(key.split("-")[-2]) for key in fleet.objects("c")) == [200, 245]


@pytest.mark.parametrize(
    ("manifest", "expected"), [(HYBRID, 4 * BLOCK + 4), (LARGE_STATE, 290)], ids=["small", "large"]
)
def test_a_prompt_that_leaves_a_chat_hits_at_an_end_that_stayed(fleet, manifest, expected):
    writer = fleet.node()
    for length in range(200, 400, 10):
        put(writer.client(), text(length), manifest)
    writer.settle()
    assert restore(fleet.node().client(), text(205) + text(99, 1), manifest) == 200
    assert restore(fleet.node().client(), text(295) + text(99, 1), manifest) == expected
