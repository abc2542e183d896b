"""The bucket is 30 ms away, as a real one is."""

import pytest
from distant_relay import DistantRelay
from states import BLOCK, HYBRID, put, put_blocks, restore, restore_blocks, text

LENGTH = 64 * BLOCK + 9


@pytest.fixture
def relay(server):
    with DistantRelay(server.port) as started:
        yield started


def test_a_new_machine_gets_all_that_it_waits_for(fleet, relay):
    writer = fleet.node(relay)
    put(writer.client(), text(LENGTH), HYBRID)
    put_blocks(writer.client(), range(200))
    writer.settle()
    reader = fleet.node(relay)
    assert restore(reader.client(), text(LENGTH + 500), HYBRID) == LENGTH
    assert restore_blocks(reader.client(), range(200)) == [BLOCK] * 200
    assert [node.stat("s3_failed_requests") for node in (writer, reader)] == [0, 0]


def test_a_first_request_that_cannot_wait_leaves_a_hit_for_the_second(fleet, relay):
    writer = fleet.node()
    put(writer.client(), text(LENGTH))
    writer.settle()
    reader = fleet.node(relay, s3_lookup_timeout="1s")
    assert restore(reader.client(), text(LENGTH), timeout=0.2) < LENGTH  # it waits for three round trips
    reader.settle()
    lookups = reader.stat("s3_lookups")
    assert restore(reader.client(), text(LENGTH)) == LENGTH
    assert reader.stat("s3_lookups") == lookups
