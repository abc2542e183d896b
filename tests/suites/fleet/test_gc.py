"""gc goes by use, and takes tails first."""

import pytest
from proxy import s3_error
from states import BLOCK, DENSE, HYBRID, put, put_blocks, restore, restore_blocks, text
from support import wait_for

SYSTEM = text(4 * BLOCK)


def logs(fleet):
    return set(fleet.server.sizes(f"{fleet.prefix}/uses/"))


def quiet_node(fleet, **settings):
    """It writes a use log only when it runs gc."""
    return fleet.node(s3_poll_interval="1h", **settings)


def shrink(node, fleet, kind, count):
    """Makes gc delete that many objects of about the size of that kind's."""
    sizes = fleet.objects(kind).values()
    answer = node.admin.gc(max_size=sum(fleet.objects().values()) - (count - 1) * max(sizes) - 1)
    assert answer["removed_objects"] == count


def test_a_prompt_that_is_only_hit_locally_on_another_machine_stays(fleet):
    writer = quiet_node(fleet)
    put(writer.client(), SYSTEM)
    writer.settle()
    hitter = fleet.node()
    hitter.client().prefetch(DENSE, SYSTEM)
    wait_for(lambda: hitter.stat("blocks") == 4)
    put(writer.client(), text(4 * BLOCK, 1))
    writer.settle()
    assert logs(fleet) == set()
    assert restore(hitter.client(), SYSTEM + text(9, 2)) == len(SYSTEM)
    wait_for(lambda: logs(fleet))

    shrink(writer, fleet, "b", 4)
    client = fleet.node().client()
    assert (restore(client, SYSTEM), restore(client, text(4 * BLOCK, 1))) == (len(SYSTEM), 0)


def test_a_prompt_shrinks_from_its_tail(fleet):
    node = quiet_node(fleet)
    for blocks in (4, 10, 16):
        put(node.client(), text(blocks * BLOCK))
    node.settle()
    for left in (13, 7, 2):
        shrink(node, fleet, "b", len(fleet.objects("b")) - left)
        assert restore(quiet_node(fleet).client(), text(16 * BLOCK)) == left * BLOCK


def test_the_end_that_is_hit_stays_with_its_blocks(fleet):
    node = quiet_node(fleet)
    for length in (2 * BLOCK + 9, 3 * BLOCK + 9):
        put(node.client(), text(length), HYBRID)
        node.settle()
        if length < 3 * BLOCK:
            wanted = fleet.objects()
    assert restore(node.client(), text(2 * BLOCK + 20), HYBRID) == 2 * BLOCK + 9
    node.admin.gc(max_size=sum(wanted.values()))
    assert fleet.objects() == wanted


@pytest.mark.parametrize(("step", "kind"), [(1, "k"), (24, "kb")])
def test_a_hit_on_a_keyed_block_keeps_those_before_it(fleet, step, kind):
    node = quiet_node(fleet)
    put_blocks(node.client(), range(4 * step))
    node.settle()
    put_blocks(node.client(), range(1000, 1000 + step))
    node.settle()
    assert restore_blocks(node.client(), [2 * step - 1]) == [BLOCK]

    def firsts():
        return restore_blocks(quiet_node(fleet).client(), [0, step, 2 * step, 3 * step, 1000])

    for expected in ([1, 1, 1, 0, 1], [1, 1, 0, 0, 1], [1, 1, 0, 0, 0], [1, 0, 0, 0, 0]):
        shrink(node, fleet, kind, 1)
        assert firsts() == [BLOCK * found for found in expected]


def test_logs_go_when_they_are_superseded_damaged_or_cleared(fleet, server):
    node = quiet_node(fleet)
    put(node.client(), SYSTEM)
    node.settle()
    node.admin.gc()
    (first,) = logs(fleet)
    restore(node.client(), SYSTEM)
    node.admin.gc()
    (second,) = logs(fleet)
    assert second != first

    server.put(second, server.get(second)[:-1] + b"\x80")
    foreign = f"{fleet.prefix}/uses/notes.txt"
    server.put(foreign, b"mine")
    assert node.admin.gc()["removed_objects"] == 0
    assert logs(fleet) == {foreign}

    restore(node.client(), SYSTEM)
    node.admin.gc()
    assert len(logs(fleet)) == 2
    node.admin.clear(all=True)
    assert logs(fleet) == {foreign}


def test_hits_do_not_wait_for_a_log_that_is_stalled(fleet, proxy):
    node = fleet.node(proxy)
    proxy.spoil(proxy.hold, lambda request: request.is_use_log)
    put(node.client(), SYSTEM)
    wait_for(lambda: any(request.is_use_log for request in proxy.requests))
    for _ in range(20):
        assert restore(node.client(), SYSTEM, timeout=5) == len(SYSTEM)
    assert logs(fleet) == set()


def test_a_bucket_without_versions_needs_no_listing_of_them_on_any_page(fleet, proxy):
    node = fleet.node(proxy)
    put(node.client(), text(1010 * BLOCK))
    node.settle()
    asked = []

    def refuse(request):
        asked.append(request)
        return s3_error(403, "AccessDenied")

    proxy.spoil(refuse, lambda request: "key-marker=" in request.target)
    assert node.admin.gc()["removed_objects"] == 0
    assert asked
