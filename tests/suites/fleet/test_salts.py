"""One user's state goes from a whole fleet, and times to live hold there."""

import pytest
from states import BLOCK, DENSE, HYBRID, put, put_blocks, restore, restore_blocks, state_of, text
from support import wait_for

import statecache as sc

TOKENS = text(300)


def store(node, salt, manifest=DENSE, **options):
    node.client().put(manifest, sc.Prompt(TOKENS, salt), state_of(manifest, TOKENS, 0), **options)


def found(node, salt, manifest=DENSE):
    with node.client().lookup(manifest, sc.Prompt(TOKENS, salt)) as hit:
        return hit.tokens


def test_a_salt_goes_from_the_bucket_and_every_daemon(fleet):
    first, second, stopped, empty = (fleet.node() for _ in range(4))
    store(first, "bob")
    put_blocks(first.client(), [1, 2], user_salt="bob")
    first.settle()
    others = {name for name in fleet.objects() if not name.endswith("/manifest")}
    store(first, "ann", HYBRID)
    store(first, "ann with an adapter", user_salt="ann")
    put_blocks(first.client(), [3, 4], user_salt="ann")
    first.settle()

    def anns(node):
        blocks = restore_blocks(node.client(), [3, 4])
        return [found(node, "ann", HYBRID), found(node, "ann with an adapter"), *blocks]

    for node in (second, stopped):
        assert anns(node) == [300, 300, BLOCK, BLOCK]
    stopped.stop()

    # This daemon knows neither the user nor the models.
    status, said = empty.cli("clear", "--salt", "ann")
    assert (status, "reached the bucket" in said) == (0, True)
    assert {name for name in fleet.objects() if not name.endswith("/manifest")} == others
    for node in (first, second, stopped.start(), empty):
        wait_for(lambda node=node: anns(node) == [0, 0, 0, 0])
        assert (found(node, "bob"), restore_blocks(node.client(), [1, 2])) == (300, [BLOCK, BLOCK])

    store(second, "ann")
    second.settle()
    assert found(first, "ann") == 300
    # A daemon that forgot the clear would apply it again.
    second.stop()
    assert found(second.start(), "ann") == 300
    assert second.stat("s3_fetched_objects") == 0


def test_a_salt_goes_from_peers_that_pulled_it(peers):
    first, second, third = peers.nodes(3)
    for salt in ("ann", "bob"):
        store(first, salt)
    first.announce()
    assert (found(second, "ann"), found(second, "bob")) == (300, 300)
    assert third.cli("clear", "--salt", "ann")[0] == 0
    for node in (third, first, second):
        wait_for(lambda node=node: found(node, "ann") == 0)
    wait_for(lambda: found(third, "bob") == 300)


def test_state_with_its_own_time_to_live_stays_out_of_the_bucket(fleet):
    node = fleet.node(time_to_live="1h")
    put(node.client(), TOKENS, time_to_live=600)
    assert restore(node.client(), TOKENS) == 300
    node.settle()
    assert (fleet.objects(), node.stat("s3_dropped_uploads")) == ({}, 0)


def test_so_does_a_checkpoint_that_it_adds_to_rows_that_last(fleet):
    node = fleet.node()
    put(node.client(), TOKENS, HYBRID)
    node.settle()
    lasting = fleet.objects()
    put(node.client(), TOKENS[:200], HYBRID, time_to_live=600)
    assert restore(node.client(), TOKENS[:200], HYBRID) == 200
    node.settle()
    assert fleet.objects() == lasting


def test_a_pulled_copy_expires_too(peers):
    first, second = peers.nodes(2)
    put(first.client(), TOKENS, time_to_live=5)
    first.announce()
    if restore(second.client(), TOKENS) == 0:
        pytest.skip("this machine took longer to pull than the state lives")
    for node in (first, second):
        wait_for(lambda node=node: node.stat("stored_bytes") == 0)
