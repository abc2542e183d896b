"""A bucket that is slow, throttling or absent. A call that passes its deadline raises."""

import collections
import dataclasses
import socket

import pytest
from proxy import Response, s3_error
from states import BLOCK, DENSE, HYBRID, block_keys, put, put_blocks, restore, restore_blocks, text
from support import wait_for

FAULTS = {
    "SlowDown": lambda _: s3_error(503, "SlowDown"),
    "InternalError": lambda _: s3_error(500, "InternalError"),
    "AccessDenied": lambda _: s3_error(403, "AccessDenied"),
    "Empty reply": lambda _: None,
    "502": lambda _: Response(502, {}, b"<html>Bad Gateway"),
}


@pytest.fixture
def _stored(fleet):
    writer = fleet.node()
    put(writer.client(), text(300))
    put_blocks(writer.client(), range(3))
    writer.settle()


def assert_serves_alone(node):
    client = node.client(lookup_timeout=4, transfer_timeout=4)
    put(client, text(200, 1), sync=True)
    assert restore(client, text(400, 1)) == 200
    assert restore(client, text(300)) == 0
    assert restore_blocks(client, range(3)) == [0] * 3


def assert_catches_up(fleet, node):
    wait_for(lambda: restore(node.client(), text(300)) == 300)
    node.settle()
    assert restore(fleet.node().client(), text(200, 1)) == 200
    assert (node.stat("s3_paused"), node.stat("s3_dropped_uploads"), node.bucket["failure"]) == (0, 0, None)
    assert node.stat("s3_damaged_objects") == 0


@pytest.mark.usefixtures("_stored")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_bucket_is_left_alone_until_it_works(fleet, proxy, fault):
    node = fleet.node(proxy)
    assert restore(node.client(), text(100, 2)) == 0
    proxy.spoil(FAULTS[fault])
    assert_serves_alone(node)
    wait_for(lambda: node.stat("s3_paused") and fault in (node.bucket["failure"] or ""))
    assert node.stat("s3_failed_requests") >= 5
    assert node.bucket["queued_uploads"] == 1

    proxy.take()
    client = node.client()
    for seed in range(100):
        assert restore(client, text(100, 10 + seed)) == 0
    assert len(proxy.take()) < 20
    proxy.heal()
    assert_catches_up(fleet, node)


def test_throttled_requests_are_retried(fleet, proxy):
    attempts = collections.Counter()

    def is_first(request):
        attempts[request.method, request.target] += 1
        return attempts[request.method, request.target] == 1 and not request.is_poll

    proxy.spoil(FAULTS["SlowDown"], is_first)
    writer, reader = fleet.node(proxy), fleet.node(proxy)
    put(writer.client(), text(BLOCK + 20))
    writer.settle()
    attempts.clear()
    assert restore(reader.client(), text(BLOCK + 20)) == BLOCK + 20
    assert reader.stat("s3_failed_requests") >= 3


@pytest.mark.usefixtures("_stored")
def test_a_body_that_breaks_off_is_fetched_again_and_not_called_damaged(fleet, proxy):
    cut = set()

    def cut_once(request):
        response = proxy.forward(request)
        if request.path in cut:
            return response
        cut.add(request.path)
        return dataclasses.replace(response, body=response.body[:9000])

    proxy.spoil(cut_once, lambda request: request.method == "GET" and "/b/" in request.path)
    objects, reader = fleet.objects(), fleet.node(proxy)
    assert restore(reader.client(), text(300)) == 300
    assert (reader.stat("s3_failed_requests"), reader.stat("s3_damaged_objects")) == (4, 0)
    assert fleet.objects() == objects


@pytest.mark.usefixtures("_stored")
@pytest.mark.parametrize(("budget", "deadline"), [("100ms", 4), ("20s", 1)])
def test_a_silent_bucket_makes_no_call_late(fleet, proxy, budget, deadline):
    node = fleet.node(proxy, s3_lookup_timeout=budget)
    assert restore(node.client(), text(100, 2)) == 0
    proxy.spoil(proxy.hold)
    client = node.client(lookup_timeout=deadline, transfer_timeout=deadline)
    put(client, text(200, 1))
    assert restore(client, text(300)) == 0
    assert client.probe(DENSE, text(400, 1)).tokens == 200
    assert client.probe_blocks(DENSE, block_keys(range(3))) == [0] * 3
    assert node.stat("s3_late_lookups") >= 3
    proxy.heal()

    # The fetch went on without its lookup. While draining, nothing else asks the bucket.
    node.settle()
    node.admin.drain()
    assert restore(node.client(), text(300)) == 300
    node.admin.resume()
    assert_catches_up(fleet, node)


def test_a_late_lookup_gets_the_blocks_that_have_come(fleet, proxy):
    writer = fleet.node()
    put(writer.client(), text(3 * BLOCK))
    writer.settle()
    early = fleet.objects()
    put(writer.client(), text(6 * BLOCK))
    writer.settle()
    late = tuple(fleet.objects().keys() - early.keys())
    proxy.spoil(proxy.hold, lambda request: request.method == "GET" and request.path.endswith(late))
    reader = fleet.node(proxy)
    assert restore(reader.client(), text(6 * BLOCK), timeout=3) == 3 * BLOCK


def test_lookups_stop_waiting_for_a_bucket_that_is_always_slow(fleet, proxy):
    node = fleet.node(proxy, s3_lookup_timeout="50ms")
    put(node.client(), text(10))
    node.settle()
    for seed in (1, 2, 3):
        proxy.spoil(proxy.hold)
        assert restore(node.client(), text(100, seed)) == 0
        proxy.heal()
        node.settle()
    node.admin.set("s3_lookup_timeout", "20s")
    proxy.spoil(proxy.hold)
    failed = node.stat("s3_failed_requests")
    assert restore(node.client(), text(100, 4)) == 0
    assert node.stat("s3_failed_requests") == failed  # so it didn't wait for the request to be given up


def test_a_daemon_stops_while_the_bucket_is_silent(fleet, proxy):
    proxy.spoil(proxy.hold, lambda request: not request.is_poll)
    node = fleet.node(proxy, s3_lookup_timeout="50ms")
    put(node.client(), text(300))
    assert restore(node.client(), text(300, 1)) == 0
    wait_for(lambda: len([request for request in proxy.requests if not request.is_poll]) >= 2)
    node.admin.shutdown()
    wait_for(lambda: "stopped" in node.log.splitlines()[-1], seconds=8)  # a request is given up after 10
    proxy.heal()
    node.start().settle()
    assert restore(fleet.node().client(), text(300)) == 300


@pytest.mark.usefixtures("_stored")
def test_nothing_listens(fleet):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        node = fleet.node(s3_endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert_serves_alone(node)
        wait_for(lambda: "connect" in (node.bucket["failure"] or ""))
        node.stop()


def test_the_bucket_does_not_exist(fleet, server):
    node = fleet.node(s3_url="s3://no-such-bucket/prefix")
    assert_serves_alone(node)
    wait_for(lambda: "NoSuchBucket" in (node.bucket["failure"] or ""))
    assert server.request("HEAD", "/no-such-bucket")[0] == 404


@pytest.mark.usefixtures("_stored")
@pytest.mark.parametrize("status", [301, 307])
def test_a_redirect_is_not_followed(fleet, proxy, new_proxy, status):
    elsewhere = new_proxy()
    proxy.spoil(lambda request: s3_error(status, "Redirect", Location=elsewhere.endpoint + request.target))
    node = fleet.node(proxy)
    assert_serves_alone(node)
    wait_for(lambda: "check the endpoint and region" in (node.bucket["failure"] or ""))
    assert elsewhere.requests == []


@pytest.mark.usefixtures("_stored")
def test_a_server_that_is_not_s3_costs_only_hits(fleet, proxy):
    node = fleet.node(proxy)
    assert restore(node.client(), text(100, 2)) == 0
    proxy.spoil(
        lambda _: Response(200, {}, b"<html>Please sign in</html>"), lambda each: each.method == "GET"
    )
    assert_serves_alone(node)
    proxy.heal()
    node.settle()
    assert restore(node.client(), text(200, 1)) == 200


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_the_queue_survives_a_restart(fleet, proxy, ending):
    proxy.spoil(FAULTS["SlowDown"], lambda request: request.method == "PUT" and not request.is_poll)
    node = fleet.node(proxy)
    put(node.client(), text(300), sync=True)
    put(node.client(namespace="b"), text(200), HYBRID, sync=True)
    put_blocks(node.client(), range(3), sync=True)
    for _ in range(2):
        assert node.stat("s3_queued_uploads") == 5
        getattr(node, ending)()
        node.start()
    assert fleet.objects() == {}
    proxy.heal()
    node.settle()

    reader = fleet.node()
    assert restore(reader.client(), text(300)) == 300
    assert restore(reader.client(namespace="b"), text(200), HYBRID) == 200
    assert restore_blocks(reader.client(), range(3)) == [BLOCK] * 3


def test_what_was_evicted_leaves_the_queue(fleet, proxy):
    proxy.spoil(FAULTS["Empty reply"])
    node = fleet.node(proxy)
    put(node.client(name="gone"), text(300))
    put(node.client(), text(300, 1))
    node.admin.evict(writer="gone")
    proxy.heal()
    node.settle()
    assert node.stat("s3_dropped_uploads") == 1
    client = fleet.node().client()
    assert (restore(client, text(300)), restore(client, text(300, 1))) == (0, 300)


@pytest.mark.usefixtures("_stored")
def test_a_kill_during_a_fetch_leaves_a_sound_store(fleet, proxy):
    last = max(fleet.objects("b"))
    proxy.spoil(proxy.hold, lambda request: request.method == "GET" and request.path.endswith(last))
    node = fleet.node(proxy)
    assert restore(node.client(), text(300), timeout=1) < 300
    node.kill()
    proxy.heal()
    assert restore(node.start().client(), text(300)) == 300
    assert node.cli("verify")[0] == 0


def test_puts_that_need_no_upload_push_nothing_out_of_the_queue(fleet, proxy):
    node = fleet.node(proxy)
    put(node.client(), text(BLOCK))
    node.settle()
    proxy.spoil(FAULTS["SlowDown"], lambda request: request.method == "PUT")
    put(node.client(), text(BLOCK, 1))

    def has_tried_often():
        put(node.client(), text(BLOCK))
        assert node.stat("s3_dropped_uploads") == 0
        return node.stat("s3_skipped_requests") >= 6

    wait_for(has_tried_often)
    proxy.heal()
    node.settle()
    assert restore(fleet.node().client(), text(BLOCK, 1)) == BLOCK
