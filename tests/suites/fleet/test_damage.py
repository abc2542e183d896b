"""Objects that are damaged, in the wrong place or gone cost hits, and nothing else."""

import pytest
from states import BLOCK, DENSE, HYBRID, manifest_of, put, put_blocks, restore, restore_blocks, text

LENGTH = 4 * BLOCK + 20


def flipped(content, offset):
    return content[:offset] + bytes([content[offset] ^ 0x10]) + content[offset + 1 :]


DAMAGE = {
    "first byte": lambda content: flipped(content, 0),
    "middle byte": lambda content: flipped(content, len(content) // 2),
    "last byte": lambda content: flipped(content, len(content) - 1),
    "one byte short": lambda content: content[:-1],
    "half": lambda content: content[: len(content) // 2],
    "empty": lambda _: b"",
    "longer": lambda content: content + b"\0",
    "all ones": lambda content: b"\xff" * len(content),
}


def store(fleet, *lengths, manifest=DENSE, seed=0, **options):
    """Gives the keys that each put added."""
    writer, added = fleet.node(), []
    for length in lengths:
        before = fleet.objects()
        put(writer.client(**options), text(length, seed), manifest)
        writer.settle()
        added.append(sorted(fleet.objects().keys() - before.keys()))
    writer.stop()
    return added


def only(keys, part):
    (key,) = [key for key in keys if part in key]
    return key


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_shorter_hit_and_the_next_put_repairs_it(fleet, server, damage):
    block = only(store(fleet, 2 * BLOCK, 3 * BLOCK, LENGTH)[1], "/b/")
    checkpoint = only(store(fleet, 100, LENGTH, manifest=HYBRID)[1], "/c/")
    reader = fleet.node()
    put_blocks(reader.client(), [0])
    reader.settle()
    reader.wipe()
    keys = {block, checkpoint, *fleet.objects("k")}
    for key in keys:
        server.put(key, DAMAGE[damage](server.get(key)))

    client = reader.start().client()
    assert restore(client, text(LENGTH)) == 2 * BLOCK
    assert restore(client, text(LENGTH), HYBRID) == 100
    assert restore_blocks(client, [0]) == [0]
    reader.settle()
    assert reader.stat("s3_damaged_objects") == 3
    assert not keys & fleet.objects().keys()
    assert reader.bucket["failure"] is None

    put(client, text(LENGTH))
    put(client, text(LENGTH), HYBRID)
    put_blocks(client, [0])
    reader.settle()
    client = fleet.node().client()
    assert restore(client, text(LENGTH), DENSE, HYBRID) == LENGTH
    assert restore_blocks(client, [0]) == [BLOCK]


def test_no_byte_of_an_object_goes_unchecked(fleet, server):
    tiny = manifest_of(
        "tiny", tensors=[{"name": "k", "role": "key", "dtype": "f32", "shape": ["prefix_tokens", 1]}]
    )
    key = only(store(fleet, 4, manifest=tiny)[0], "/c/")
    content, reader = server.get(key), fleet.node()
    offsets = [*range(32), *range(32, len(content), 7)]
    for offset in offsets:
        server.put(key, flipped(content, offset))
        assert restore(reader.client(), text(4), tiny) == 0, offset
        reader.settle()
    assert reader.stat("s3_damaged_objects") == len(offsets)
    server.put(key, content)
    assert restore(reader.client(), text(4), tiny) == 4


@pytest.mark.parametrize("source", ["earlier", "later", "end", "prompt", "namespace", "manifest"])
def test_a_sound_object_in_the_wrong_place_is_refused(fleet, server, source):
    earlier, second, later, end = store(fleet, BLOCK, 2 * BLOCK, 3 * BLOCK, 3 * BLOCK + 9)
    others = {
        "prompt": {"seed": 1},
        "namespace": {"namespace": "b"},
        "manifest": {"manifest": manifest_of("m")},
    }
    if source in others:
        other = only(store(fleet, BLOCK, 2 * BLOCK, **others[source])[1], "/b/")
    else:
        other = (
            only(end, "/c/") if source == "end" else only(earlier if source == "earlier" else later, "/b/")
        )
    server.put(only(second, "/b/"), server.get(other))
    reader = fleet.node()
    assert restore(reader.client(), text(LENGTH)) == BLOCK
    reader.settle()
    assert reader.stat("s3_damaged_objects") == 1


def test_swapped_checkpoints_and_keyed_blocks_give_no_wrong_state(fleet, server):
    writer = fleet.node()
    put_blocks(writer.client(), [0, 1])
    for seed in (1, 2):
        put(writer.client(), text(100) + text(10, seed), HYBRID)
    writer.settle()
    for kind in "ck":
        contents = {key: server.get(key) for key in fleet.objects(kind)}
        assert len(contents) == 2
        for key, content in zip(contents, reversed(contents.values()), strict=True):
            server.put(key, content)
    reader = fleet.node()
    assert restore_blocks(reader.client(), [0, 1]) == [0, 0]
    assert restore(reader.client(), text(100) + text(10, 1), HYBRID) == 0
    reader.settle()
    assert reader.stat("s3_damaged_objects") == 3


def test_a_deleted_object_is_a_miss_until_it_is_put_again(fleet, server):
    server.delete(only(store(fleet, 2 * BLOCK, 3 * BLOCK, 8 * BLOCK)[1], "/b/"))
    reader = fleet.node()
    assert restore(reader.client(), text(8 * BLOCK)) == 2 * BLOCK
    assert (reader.stat("s3_damaged_objects"), reader.stat("s3_failed_requests")) == (0, 0)
    put(reader.client(), text(8 * BLOCK))
    reader.settle()
    assert restore(fleet.node().client(), text(8 * BLOCK)) == 8 * BLOCK


@pytest.mark.parametrize(
    "content", [None, b"", b"{", HYBRID.to_json().encode()], ids=["gone", "empty", "cut", "other"]
)
def test_a_lost_manifest_comes_back_with_the_next_put(fleet, server, content):
    key = only(store(fleet, LENGTH)[0], "/manifest")
    if content is None:
        server.delete(key)
    else:
        server.put(key, content)
    reader = fleet.node()
    assert restore(reader.client(), text(LENGTH)) == 0
    put(reader.client(), text(10, 1))
    reader.settle()
    assert restore(fleet.node().client(), text(LENGTH)) == LENGTH


def test_a_damaged_local_file_is_not_uploaded(fleet, proxy):
    proxy.spoil(lambda _: None)
    writer = fleet.node(proxy)
    put(writer.client(), text(BLOCK), sync=True)
    writer.stop()
    (file,) = [path for path in (writer.directory / "blocks").rglob("*") if path.is_file()]
    file.write_bytes(flipped(file.read_bytes(), 100))
    proxy.heal()
    writer.start().settle()
    assert fleet.objects("b") == {}
    assert writer.stat("s3_dropped_uploads") == 1


def test_a_gap_in_the_rows_leaves_the_checkpoint_before_it(fleet, server):
    added = store(fleet, 100, 2 * BLOCK + 9, 3 * BLOCK + 9, 8 * BLOCK, manifest=HYBRID)
    server.delete(only(added[2], "/b/"))
    assert restore(fleet.node().client(), text(8 * BLOCK), HYBRID) == 2 * BLOCK + 9
