"""Small keyed blocks share objects."""

import numpy as np
import pytest
from proxy import s3_error
from states import BLOCK, DENSE, KINDS, ROWS, block_keys, manifest_of, put_blocks, restore_blocks
from support import wait_for

import statecache as sc

TINY = manifest_of("tiny", tensors=[{"name": "k", **ROWS, "shape": ["prefix_tokens", 1]}])


def refuse(_):
    return s3_error(403, "AccessDenied")


def share(node, numbers, name="good", **options):
    put_blocks(node.client(name=name), numbers, **options)
    node.settle()


def test_25000_blocks_all_arrive_though_the_bucket_stalls_meanwhile(fleet, proxy):
    writer, keys = fleet.node(proxy), block_keys(range(25000))
    proxy.spoil(proxy.hold, lambda request: not request.is_poll)
    blocks = [sc.KeyedBlock(key, 1, {"k": np.full((1, 1), i, "f4")}) for i, key in enumerate(keys)]
    writer.client().put_blocks(TINY, blocks)
    proxy.heal()
    writer.settle(240)
    assert writer.stat("s3_dropped_uploads") == 0
    assert len(proxy.take()) < 2500
    names = [key.rsplit("-", 1)[1] for key in fleet.objects("kb")]
    assert sum(len(name) // 10 for name in names) + len(fleet.objects("k")) == len(keys)
    numbers = range(0, len(keys), 499)
    for number, hit in zip(numbers, fleet.node().client().get_blocks(TINY, block_keys(numbers)), strict=True):
        with hit:
            found = {"k": np.zeros((1, 1), "f4")}
            hit.read(found)
            assert found["k"][0, 0] == number


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_blocks_with_state_or_windows_are_bundled_too(fleet, proxy, kind):
    writer = fleet.node(proxy)
    proxy.spoil(proxy.hold, lambda request: not request.is_poll)  # these are put one by one
    put_blocks(writer.client(), range(48), manifest=KINDS[kind])
    proxy.heal()
    writer.settle()
    assert fleet.objects("kb")
    assert restore_blocks(fleet.node().client(), range(48), KINDS[kind]) == [BLOCK] * 48


def test_any_block_is_found_and_each_bundle_is_downloaded_once(fleet, proxy):
    writer, reader = fleet.node(), fleet.node(proxy)
    share(writer, range(48))
    assert (len(fleet.objects("kb")), fleet.objects("k")) == (2, {})
    assert restore_blocks(reader.client(), [30, 99, 5]) == [BLOCK, 0, BLOCK]
    proxy.take()
    assert restore_blocks(reader.client(), range(48)) == [BLOCK] * 48
    assert len(proxy.take()) == 1 + 2

    share(writer, range(100, 110))  # after the reader's first listing
    assert restore_blocks(reader.client(), [105]) == [BLOCK]


def test_blocks_that_another_daemon_bundled_are_not_uploaded_again(fleet):
    share(fleet.node(), range(30))
    second = fleet.node()
    share(second, range(40))
    share(second, [7])
    assert (second.stat("s3_uploaded_objects"), len(fleet.objects("kb"))) == (1, 3)


def test_large_blocks_go_alone(fleet):
    manifest = manifest_of("large", tensors=[{"name": "k", **ROWS, "shape": ["prefix_tokens", 4097]}])
    share(fleet.node(), range(8), tokens=2, manifest=manifest)
    assert (len(fleet.objects("k")), fleet.objects("kb")) == (8, {})
    assert restore_blocks(fleet.node().client(), range(8), manifest) == [2] * 8


@pytest.mark.parametrize("damage", ["start", "middle", "end", "cut", "swapped", "gone"])
def test_a_damaged_bundle_is_a_miss_until_the_next_put(fleet, server, damage):
    writer, reader = fleet.node(), fleet.node()
    share(writer, range(48))
    assert restore_blocks(reader.client(), [0]) == [BLOCK]
    first, second = sorted(fleet.objects("kb"))
    content = bytearray(server.get(first if damage == "swapped" else second))
    if offset := {"start": 30, "middle": len(content) // 2, "end": -1}.get(damage):
        content[offset] ^= 1
    server.delete(second) if damage == "gone" else server.put(
        second, bytes(content[: -1 if damage == "cut" else None])
    )

    assert restore_blocks(reader.client(), range(48)) == [BLOCK] * 24 + [0] * 24
    reader.settle()
    assert reader.stat("s3_damaged_objects") == (damage != "gone")
    assert list(fleet.objects("kb")) == [first]
    share(reader, range(48))
    assert restore_blocks(fleet.node().client(), range(48)) == [BLOCK] * 48


@pytest.mark.parametrize("may_delete", [True, False], ids=["deleted", "left"])
@pytest.mark.parametrize("how", ["clear", "prefix", "writer"])
def test_what_was_removed_stays_gone_with_all_that_builds_on_it(fleet, proxy, how, may_delete):
    node, other = fleet.node(proxy), fleet.node()
    share(node, range(10), name="bad")
    with node.client().get_blocks(DENSE, block_keys([0]))[0] as hit:
        root = hit.prefix_id
    assert restore_blocks(other.client(), range(10)) == [BLOCK] * 10
    share(other, range(40))
    share(other, range(100, 110))
    assert len(fleet.objects("kb")) == 4
    if not may_delete:
        proxy.spoil(refuse, lambda request: request.method == "DELETE")
    words = {"clear": ["clear", "--all"], "prefix": ["evict", root], "writer": ["evict", "--writer", "bad"]}
    assert node.cli(*words[how])[0] == (0 if may_delete else 3)
    node.stop()

    spared = 0 if how == "clear" else BLOCK
    assert restore_blocks(fleet.node().client(), [0, 1, 105]) == [0, 0, spared]
    if may_delete or how != "prefix":  # a keyed block shows only its parent, so later ones need the deletion
        assert restore_blocks(fleet.node().client(), [9, 10, 39]) == [0, 0, 0]
    if not may_delete:
        other.admin.gc()
    assert len(fleet.objects("kb")) == (how != "clear")
    wait_for(lambda: other.client().probe_blocks(DENSE, block_keys([39])) == [0])
    share(other, range(40))
    assert restore_blocks(fleet.node().client(), range(40)) == [BLOCK] * 40


def test_a_dropped_upload_is_logged(fleet, proxy):
    proxy.spoil(refuse, lambda request: request.method == "PUT")
    node = fleet.node(proxy)
    put_blocks(node.client(name="gone"), range(50))
    node.admin.evict(writer="gone", local=True)
    proxy.heal()
    node.settle()
    assert node.stat("s3_dropped_uploads") == 50
    wait_for(lambda: "of the uploads to the bucket; the last because it isn't stored any more" in node.log)
    assert node.log.count("of the uploads to the bucket") < 5
