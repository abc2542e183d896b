"""What one daemon stored, another restores."""

import concurrent.futures
import re
from pathlib import Path

import numpy as np
import pytest
from states import (
    BLOCK,
    DENSE,
    HYBRID,
    KINDS,
    ROWS,
    STATE,
    WINDOWED,
    assert_equal,
    assert_siblings_hit,
    block_keys,
    manifest_of,
    put,
    put_blocks,
    read,
    restore,
    restore_blocks,
    state_of,
    text,
)
from support import free_port, wait_for

import statecache as sc


@pytest.mark.parametrize("kind", KINDS)
def test_a_put_is_a_hit_elsewhere_and_stays_there(fleet, kind):
    manifest, writer, reader = KINDS[kind], fleet.node(), fleet.node()
    lengths = [1, 20, BLOCK, BLOCK + 1, 5 * BLOCK - 1, 5 * BLOCK, 1000]
    for seed, length in enumerate(lengths):
        put(writer.client(), text(length, seed), manifest)
    writer.settle()

    for seed, length in enumerate(lengths):
        assert restore(reader.client(), text(length + 200, seed), manifest) == length
    reader.settle()
    assert (reader.stat("s3_uploaded_objects"), reader.stat("s3_damaged_objects")) == (0, 0)

    reader.stop()
    with sc.Daemon(reader.directory) as alone:
        for seed, length in enumerate(lengths):
            assert restore(alone.client(), text(length, seed), manifest) == length


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_moves_between_machines(fleet, kind):
    manifest, nodes = KINDS[kind], [fleet.node(s3_min_tokens=1) for _ in range(3)]
    stored = 0
    for turn, length in enumerate([10, 30, 50, 64, 70, 100, 127, 129, 400, 410, 448, 700]):
        node = nodes[turn % 3]
        assert restore(node.client(), text(length), manifest) == stored
        assert put(node.client(), text(length), manifest).reused_tokens == stored
        node.settle()
        stored = length
    assert restore(fleet.node().client(), text(800), manifest) == 700


@pytest.mark.parametrize(
    ("shared", "expected"), [(5, 0), (BLOCK + 30, BLOCK), (3 * BLOCK, 3 * BLOCK), (3 * BLOCK + 20,) * 2]
)
def test_rows_are_cut_at_blocks_and_within_the_last_part(fleet, shared, expected):
    writer = fleet.node()
    put(writer.client(), text(3 * BLOCK + 40))
    writer.settle()
    assert restore(fleet.node().client(), text(shared) + text(200, 1)) == expected


@pytest.mark.parametrize("manifest", [HYBRID, WINDOWED], ids=["hybrid", "windowed"])
def test_state_and_windows_hit_at_the_last_put_that_the_prompt_follows(fleet, manifest):
    writer = fleet.node()
    for length in (200, 400, 600, 1000):
        put(writer.client(), text(length), manifest)
    writer.settle()
    for shared, expected in [(199, 0), (205, 200), (599, 400), (990, 600), (1000, 1000)]:
        assert restore(fleet.node().client(), text(shared) + text(100, 1), manifest) == expected


@pytest.mark.parametrize("seed", range(4))
def test_window_rows_are_fetched_from_the_file_of_a_sibling_prompt(fleet, seed):
    writer, reader = fleet.node(s3_min_tokens=1), fleet.node(s3_min_tokens=1)
    assert_siblings_hit(writer, reader, writer.settle, seed)
    assert reader.stat("s3_damaged_objects") == 0


def test_max_tokens_and_align_hold_for_a_remote_hit(fleet):
    writer = fleet.node()
    put(writer.client(), text(300))
    for length in (96, 200, 300):
        put(writer.client(), text(length), HYBRID)
    writer.settle()
    assert restore(fleet.node().client(), text(300), max_tokens=299) == 299
    assert restore(fleet.node().client(), text(300), max_tokens=100) == 100
    assert restore(fleet.node().client(), text(300), align=48) == 288
    assert restore(fleet.node().client(), text(300), HYBRID, max_tokens=299) == 200
    assert restore(fleet.node().client(), text(300), HYBRID, align=48) == 96


def test_a_checkpoint_that_is_added_to_stored_rows_is_shared(fleet):
    writer = fleet.node()
    put(writer.client(), text(500), HYBRID)
    writer.settle()
    put(writer.client(), text(150), HYBRID)
    writer.settle()
    assert restore(fleet.node().client(), text(160), HYBRID) == 150


def test_an_omitted_state_tensor_stays_omitted(fleet):
    manifest, writer = (
        manifest_of("o", {"name": "s", **STATE}, {"name": "o", **STATE, "presence": "optional"}),
        fleet.node(),
    )
    tensors = state_of(manifest, text(100))
    del tensors["o"]
    writer.client().put(manifest, text(100), tensors)
    writer.settle()
    with fleet.node().client().lookup(manifest, text(100)) as hit:
        assert (hit.tokens, hit.has_tensor("s"), hit.has_tensor("o")) == (100, True, False)


def test_several_manifests_meet_where_all_can(fleet):
    first, second = fleet.node(), fleet.node()
    put(first.client(), text(450))
    for length in (100, 300, 500):
        put(second.client(), text(length), HYBRID)
    for length in (100, 350):
        put(second.client(), text(length), WINDOWED)
    first.settle()
    second.settle()
    assert restore(fleet.node().client(), text(600), DENSE, HYBRID) == 300
    assert restore(first.client(), text(600), HYBRID, DENSE) == 300
    assert restore(fleet.node().client(), text(600), DENSE, HYBRID, WINDOWED) == 100
    assert restore(fleet.node().client(), text(600), DENSE, manifest_of("unknown")) == 0


def test_keyed_blocks(fleet):
    writer = fleet.node()
    put_blocks(writer.client(), range(20))
    put_blocks(writer.client(), [20], tokens=9)
    put_blocks(writer.client(), [30], manifest=HYBRID)
    put_blocks(writer.client(), [31], manifest=WINDOWED)
    writer.settle()
    expected = [BLOCK] * 20 + [9, 0]
    assert fleet.node().client().probe_blocks(DENSE, block_keys(range(22))) == expected
    client = fleet.node().client()
    assert restore_blocks(client, [3, 99, 5]) == [BLOCK, 0, BLOCK]
    assert restore_blocks(client, range(22)) == expected
    assert restore_blocks(client, [30, 31], HYBRID) == [BLOCK, 0]
    assert restore_blocks(client, [30, 31], WINDOWED) == [0, BLOCK]


@pytest.mark.parametrize(
    "storage",
    [{"cache_type_k": name, "cache_type_v": name} for name in sc.CacheQuantType]
    + [{"cache_type_k": "q4_0", "cache_type_v": "q8_0", "transform": True}, {"max_error": 0.02}],
    ids=lambda storage: "-".join(map(str, storage.values())),
)
def test_quantized_state_travels_as_it_is_stored(fleet, storage):
    wide = [
        {"name": role, **ROWS, "role": role, "shape": ["prefix_tokens", 1024]} for role in ("key", "value")
    ]
    manifest, writer, reader = manifest_of("q", tensors=wide, storage=storage), fleet.node(), fleet.node()
    stored = sum(put(writer.client(), text(length), manifest).stored_bytes for length in (128, 300))
    writer.settle()
    with (
        writer.client().lookup(manifest, text(300)) as own,
        reader.client().lookup(manifest, text(300)) as far,
    ):
        assert far.tokens == 300
        assert_equal(read(far, manifest), read(own, manifest))
    assert stored < sum(fleet.objects().values()) < 1.05 * stored


def test_namespaces_manifests_salts_and_marks_are_kept_apart(fleet):
    writer, reader = fleet.node(), fleet.node()
    names = ["a", "A", "a.b", "a-b"]
    for number, name in enumerate(names):
        put(writer.client(namespace=name), text(200), writer=number)
    put_blocks(writer.client(namespace="a"), [0])
    marked = sc.Prompt(text(200, 1), "salt", [sc.MediaMark(BLOCK, 70, "cat")])
    writer.client().put(DENSE, marked, state_of(DENSE, text(200, 1)))
    writer.settle()

    for number, name in enumerate(names):
        assert restore(reader.client(namespace=name), text(200), writer=number) == 200
    stranger = reader.client(namespace="b")
    assert stranger.probe(DENSE, text(200)).reason == sc.StopReason.UNKNOWN_MANIFEST
    assert restore_blocks(stranger, [0]) == [0]
    assert restore(reader.client(namespace="a"), text(200), manifest_of("other")) == 0
    for other in (text(200, 1), sc.Prompt(text(200, 1), "pepper", marked.marks)):
        assert reader.client().probe(DENSE, other).tokens == 0
    dog = sc.Prompt(text(200, 1), "salt", [sc.MediaMark(BLOCK, 70, "dog")])
    assert reader.client().probe(DENSE, dog).tokens == BLOCK
    assert reader.client().probe(DENSE, marked).tokens == 200


def test_two_writers_with_different_bytes_leave_whole_blocks(fleet):
    writers, length = [fleet.node(), fleet.node()], 30 * BLOCK + 20

    def write(number):
        for seed in range(4):
            put(writers[number].client(), text(length, seed), HYBRID, writer=number)
        writers[number].settle()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(write, range(2)))
    reader = fleet.node()
    for seed in range(4):
        with reader.client().lookup(HYBRID, text(length, seed)) as hit:
            assert hit.tokens == length
            found = read(hit, HYBRID)
        versions = [state_of(HYBRID, text(length, seed), number) for number in range(2)]
        assert any(np.array_equal(found["s"], version["s"]) for version in versions)
        for begin in range(0, length, BLOCK):
            rows = slice(begin, begin + BLOCK)
            assert any(all(np.array_equal(found[n][rows], each[n][rows]) for n in "kv") for each in versions)
        for number, writer in enumerate(writers):
            assert restore(writer.client(), text(length + 100, seed), HYBRID, writer=number) == length
    assert reader.stat("s3_damaged_objects") == 0


def test_a_fetch_stays_within_the_capacity(fleet):
    manifest = manifest_of("big", tensors=[{"name": "k", **ROWS, "shape": ["prefix_tokens", 4096]}])
    writer, reader = fleet.node(), fleet.node(capacity="32MiB")
    put(writer.client(), text(48 * BLOCK), manifest)
    put(writer.client(), text(8 * BLOCK, 1), manifest)
    writer.settle()
    assert 0 < restore(reader.client(), text(48 * BLOCK), manifest) < 32 * BLOCK
    reader.settle()
    assert reader.stat("used_bytes") <= 32 << 20
    assert restore(reader.client(), text(8 * BLOCK, 1), manifest) == 8 * BLOCK
    assert reader.stat("s3_damaged_objects") == 0


def test_a_fetch_stays_within_a_quota_and_needs_a_grant(fleet, tmp_path):
    manifest = manifest_of("big", tensors=[{"name": "k", **ROWS, "shape": ["prefix_tokens", 4096]}])
    (tmp_path / "token").write_text("0123456789abcdef" * 4)
    (tmp_path / "s.toml").write_text('[namespaces.a]\nquota = "16 MiB"\nread = ["token-file:token"]\n')
    writer, address = fleet.node(), f"127.0.0.1:{free_port()}"
    put(writer.client(namespace="a"), text(32 * BLOCK), manifest)
    put(writer.client(namespace="b"), text(BLOCK), manifest)
    writer.settle()
    reader = fleet.node(config=tmp_path / "s.toml", listen=address)
    for options in ({"namespace": "a"}, {"namespace": "b", "token_file": tmp_path / "token"}):
        with pytest.raises(sc.Error) as caught:
            sc.Client(address, **options).lookup(manifest, text(BLOCK))
        assert caught.value.code == "refused"
    assert reader.stat("s3_lookups") == 0

    client = sc.Client(address, namespace="a", token_file=tmp_path / "token", lookup_timeout=60)
    assert 14 * BLOCK <= restore(client, text(32 * BLOCK), manifest) <= 16 * BLOCK
    reader.settle()
    assert reader.stat("stored_bytes") <= 16 << 20


def test_a_prefetch_brings_state_from_the_bucket_without_a_lookup(fleet):
    writer, reader, prompt = fleet.node(), fleet.node(), text(10 * BLOCK, 1)
    put(writer.client(), prompt)
    put_blocks(writer.client(), [1, 2])
    writer.settle()
    assert reader.client().prefetch(DENSE, prompt) == 0
    assert reader.client().prefetch_blocks(DENSE, block_keys([1, 2])) == 0
    wait_for(lambda: reader.stat("blocks") == 12)
    assert reader.stat("lookups") == 0


def test_the_manuals_check_of_a_bucket_prints_what_it_says(fleet, tmp_path):
    root = Path(__file__).parents[3]
    page = (root / "docs/fleet.md").read_text()
    shown, tokens = re.search(r'It prints "(.*)"\.\n *statecache get .* --tokens (\S+)', page).groups()
    example = root / "examples/first-hit"

    def run(node, command, tokens, *more):
        named = ["--manifest", example / "manifest.json", "--tokens", example / tokens]
        return node.cli(command, "--connect", node.address, "--timeout", "60s", *named, *more)[1]

    writer, reader = fleet.node(), fleet.node()
    run(writer, "put", "prompt.json", "--input", example / "state.safetensors")
    wait_for(lambda: writer.stat("s3_uploaded_objects") and not writer.stat("s3_queued_uploads"))
    assert "an eighth of a block" in " ".join(run(reader, "explain", "next-prompt.json").split())
    assert run(reader, "get", tokens, "--output", tmp_path / "prefix.safetensors").startswith(shown)
