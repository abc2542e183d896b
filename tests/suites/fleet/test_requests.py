"""What a call costs in requests."""

import concurrent.futures
import math
import re

import pytest
from states import BLOCK, DENSE, HYBRID, put, put_blocks, restore, restore_blocks, text
from support import free_port, page


def block_gets(requests):
    return [request.path for request in requests if request.method == "GET" and "/b/" in request.path]


@pytest.mark.parametrize("manifest", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_search_takes_few_requests_and_lists_one_place_at_a_time(fleet, proxy, manifest):
    writer, reader, blocks = fleet.node(), fleet.node(proxy), 4096
    put(writer.client(), text(100 * BLOCK + 9), manifest)
    writer.settle()
    for prompt, tokens in [(text(blocks * BLOCK, 1), 0), (text(blocks * BLOCK), 100 * BLOCK + 9)]:
        proxy.take()
        assert restore(reader.client(), prompt, manifest) == tokens
        reader.settle()
        requests = proxy.take()
        fetched = block_gets(requests)
        assert len(fetched) == len(set(fetched)) == tokens // BLOCK
        assert 0 < len(requests) - len(fetched) <= 3 * math.log2(blocks)
        for request in requests:
            if request.is_listing:
                assert re.search(r"/c/[0-9a-f]{16,}/", request.query["prefix"])


def test_only_what_is_missing_moves(fleet, proxy):
    first, second = fleet.node(), fleet.node(proxy)
    put(first.client(), text(10 * BLOCK))
    put(second.client(), text(6 * BLOCK))
    first.settle()
    second.settle()
    proxy.take()
    assert restore(second.client(), text(13 * BLOCK)) == 10 * BLOCK
    assert len(block_gets(proxy.take())) == 4
    put(second.client(), text(13 * BLOCK))
    second.settle()
    assert len([each for each in proxy.take() if each.method == "PUT" and "/b/" in each.path]) == 3


def test_a_local_hit_that_is_nearly_whole_asks_nothing(fleet, proxy):
    writer, reader = fleet.node(), fleet.node(proxy)
    put(reader.client(), text(200))
    put_blocks(reader.client(), range(4))
    put(writer.client(), text(263))
    reader.settle()
    writer.settle()
    proxy.take()
    assert restore(reader.client(), text(263)) == 200
    assert restore_blocks(reader.client(), range(4)) == [BLOCK] * 4
    reader.admin.drain()
    assert restore(reader.client(), text(1000)) == 200
    reader.admin.resume()
    assert proxy.take() == []
    reader.admin.set("s3_min_tokens", 63)
    assert restore(reader.client(), text(263)) == 263


def test_absent_keyed_blocks_end_the_search(fleet, proxy):
    writer, reader = fleet.node(), fleet.node(proxy)
    put_blocks(writer.client(), range(5))
    writer.settle()
    assert restore_blocks(reader.client(), range(1000)) == [BLOCK] * 5 + [0] * 995
    reader.settle()
    assert len(proxy.take()) <= 2 + 5 + 2 * 8  # eight that are absent, and those under way


def test_lookups_of_one_prompt_share_a_fetch(fleet, proxy):
    writer, reader = fleet.node(), fleet.node(proxy)
    put(writer.client(), text(20 * BLOCK))
    writer.settle()
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        found = pool.map(lambda seed: restore(reader.client(), text(20 * BLOCK) + text(99, seed)), range(12))
        assert list(found) == [20 * BLOCK] * 12
    assert len(block_gets(proxy.take())) == 20


def test_the_counters_agree_with_the_traffic(fleet, new_proxy):
    up, down, port = new_proxy(), new_proxy(), free_port()
    writer = fleet.node(up, s3_poll_interval="1h")
    reader = fleet.node(down, s3_poll_interval="1h", metrics_listen=f"127.0.0.1:{port}")
    put(writer.client(), text(300))
    writer.settle()
    assert restore(reader.client(), text(300)) == 300
    reader.settle()
    assert writer.stat("s3_requests") == len(up.requests)
    assert writer.stat("s3_sent_bytes") == sum(len(request.body) for request in up.requests)
    assert reader.stat("s3_requests") == len(down.requests)
    assert reader.stat("s3_received_bytes") >= sum((fleet.objects("b") | fleet.objects("c")).values())
    metrics = page(port, "/metrics")
    for name, value in {"lookups_total": 1, "fetched_objects_total": 5, "failed_requests_total": 0}.items():
        assert f"\nstatecache_s3_{name} {value}\n" in metrics


def test_puts_of_one_prefix_upload_it_once(fleet, proxy):
    proxy.spoil(proxy.hold)
    node = fleet.node(proxy)
    for extra in range(4):
        put(node.client(), text(20 * BLOCK + extra))
    proxy.heal()
    node.settle()
    written = [request.path for request in proxy.take() if request.method == "PUT"]
    assert len(written) == len(set(written))
    assert len(fleet.objects()) == 22  # the last turn has replaced the ends before it
