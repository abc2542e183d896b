"""What one daemon holds, another pulls from it. There is no bucket unless a test says so."""

import concurrent.futures
import threading
import time
from datetime import datetime

import numpy as np
import pytest
from states import (
    BLOCK,
    DENSE,
    HYBRID,
    KINDS,
    ROWS,
    WINDOWED,
    assert_equal,
    assert_siblings_hit,
    manifest_of,
    put,
    put_blocks,
    read,
    restore,
    restore_blocks,
    state_of,
    text,
)
from support import wait_for

import statecache as sc

# 16 KiB a token, so that a hit has several batches.
WIDE = manifest_of("wide", {"name": "wide", **ROWS, "shape": ["prefix_tokens", 4096]})


@pytest.mark.parametrize("kind", KINDS)
def test_a_put_is_a_hit_on_the_others_and_stays_there(peers, kind):
    manifest, (writer, *readers) = KINDS[kind], peers.nodes(4, peer_min_tokens=1)
    lengths = [1, 20, BLOCK, BLOCK + 1, 5 * BLOCK - 1, 5 * BLOCK, 1000, 100 * BLOCK + 7]
    for seed, length in enumerate(lengths):
        put(writer.client(), text(length, seed), manifest)

    # Each reader has only the one before it to pull from.
    for holder, reader in zip([writer, *readers], readers, strict=False):
        holder.announce()
        for seed, length in enumerate(lengths):
            assert restore(reader.client(), text(length + 200, seed), manifest) == length
        assert (reader.stat("peer_pulls"), reader.stat("peer_failed_pulls")) == (len(lengths), 0)
        assert reader.stat("peer_pulled_bytes") == holder.stat("peer_served_bytes") > 0
        holder.stop()

    reader.stop()
    with sc.Daemon(reader.directory) as alone:
        for seed, length in enumerate(lengths):
            assert restore(alone.client(), text(length, seed), manifest) == length


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_moves_between_machines(peers, kind):
    manifest, nodes = KINDS[kind], peers.nodes(4, peer_min_tokens=1)
    stored = 0
    for turn, length in enumerate([10, 30, 50, 64, 70, 100, 127, 129, 400, 410, 448, 700]):
        node = nodes[turn % 4]
        assert restore(node.client(), text(length), manifest) == stored
        assert put(node.client(), text(length), manifest).reused_tokens == stored
        node.announce()
        stored = length
    assert restore(peers.node().client(), text(800), manifest) == 700


def test_rows_are_pulled_up_to_any_token_and_only_those_that_are_missing(peers):
    writer, reader = peers.nodes(2)
    put(writer.client(), text(20 * BLOCK))
    writer.announce()
    assert restore(reader.client(), text(10 * BLOCK + 30) + text(200, 1)) == 10 * BLOCK + 30
    assert restore(reader.client(), text(20 * BLOCK)) == 20 * BLOCK
    assert reader.stat("peer_pulled_bytes") <= DENSE.size(21 * BLOCK).raw_bytes


def test_the_holder_of_the_longest_prefix_is_asked(peers):
    *holders, reader = peers.nodes(4)
    for holder, blocks in zip(holders, [3, 300, 40], strict=True):
        put(holder.client(), text(blocks * BLOCK))
        holder.announce()
    assert restore(reader.client(), text(400 * BLOCK)) == 300 * BLOCK
    assert [holder.stat("peer_served_hits") for holder in holders] == [0, 1, 0]


def test_a_shared_first_token_is_not_worth_a_block(peers):
    writer, reader = peers.nodes(2)
    put(writer.client(), [1, *text(300)])
    writer.announce()
    assert restore(reader.client(), [1, *text(300, 1)]) == 0
    assert restore(reader.client(), [1, *text(7), *text(300, 1)]) == 8


def test_a_checkpoint_is_pulled_onto_rows_that_are_here(peers):
    writer, reader = peers.nodes(2)
    put(reader.client(), text(500), HYBRID)
    put(writer.client(), text(300), HYBRID)
    writer.announce()
    assert restore(reader.client(), text(400), HYBRID) == 300
    assert reader.stat("peer_pulled_bytes") == 32 * 4


@pytest.mark.parametrize("seed", range(4))
def test_window_rows_are_pulled_from_the_file_of_a_sibling_prompt(peers, seed):
    writer, reader = peers.nodes(2, peer_min_tokens=1)
    assert_siblings_hit(writer, reader, writer.announce, seed)
    assert reader.stat("peer_failed_pulls") == 0


def test_several_manifests_and_an_alignment(peers):
    writer, reader = peers.nodes(2)
    for length in (128, 200, 256):
        put(writer.client(), text(length), HYBRID)
    for length in (128, 200):
        put(writer.client(), text(length), WINDOWED)
    writer.announce()
    assert restore(reader.client(), text(400), HYBRID, WINDOWED, align=16) == 128
    assert restore(reader.client(), text(400), HYBRID, WINDOWED) == 200


def test_keyed_blocks_come_from_several_holders(peers):
    first, second, reader = peers.nodes(3)
    put_blocks(first.client(), range(300))
    put_blocks(second.client(), range(300, 400), tokens=20)
    put_blocks(reader.client(), range(5))
    first.announce()
    second.announce()
    assert restore_blocks(reader.client(), range(410)) == [BLOCK] * 300 + [20] * 100 + [0] * 10
    assert reader.stat("peer_pulled_bytes") == DENSE.size(295 * BLOCK + 100 * 20).raw_bytes


def test_quantized_bytes_move_as_they_are(peers):
    manifest = manifest_of("small", storage={"cache_type_k": "q8_0", "cache_type_v": "q4_0"})
    writer, reader = peers.nodes(2)
    put(writer.client(), text(1000), manifest)
    writer.announce()
    with (
        writer.client().lookup(manifest, text(1000)) as near,
        reader.client().lookup(manifest, text(1000)) as far,
    ):
        assert_equal(read(far, manifest), read(near, manifest))
    assert reader.stat("peer_pulled_bytes") == writer.stat("stored_bytes") < writer.stat("raw_bytes") / 4


def test_a_large_hit_and_a_store_that_holds_only_part_of_it(peers):
    writer, roomy = peers.nodes(2)
    small = peers.node(capacity="24MiB")
    put(writer.client(), text(3000), WIDE)
    writer.announce()
    assert 500 < restore(small.client(), text(3000), WIDE) < 1500
    assert restore(roomy.client(), text(3000), WIDE) == 3000
    assert small.fleet["pull_failure"] is None


def test_lookups_that_miss_together_pull_once(peers):
    writer, reader = peers.nodes(2)
    put(writer.client(), text(1000), WIDE)
    writer.announce()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert (
            list(pool.map(lambda _: reader.client().probe(WIDE, text(1000)).tokens, range(6))) == [1000] * 6
        )
    assert writer.stat("peer_served_bytes") == WIDE.size(1000).raw_bytes


def test_a_lookup_that_comes_during_a_pull_waits_for_it(peers, new_relay):
    relay, may_pass = new_relay(), threading.Event()
    writer, reader = peers.node(peer_address=relay.address), peers.node()
    relay.lead_to(writer)
    put(writer.client(), text(1500), WIDE)
    writer.announce()
    # Each of the pull's 4 connections gets one batch of about 4 MiB through, and there are 6.
    relay.rule = lambda chunk, offset: chunk if offset < 5_000_000 or may_pass.wait(30) else None
    reader.client().prefetch(WIDE, text(1500))
    wait_for(lambda: reader.stat("stored_bytes") > 0)
    reader.client().prefetch(WIDE, text(1600))
    time.sleep(0.3)
    may_pass.set()
    assert restore(reader.client(), text(1500), WIDE) == 1500
    assert writer.stat("peer_served_bytes") == WIDE.size(1500).raw_bytes


def test_a_hot_prefix_spreads_from_holder_to_holder(peers, new_relay, request):
    count = 50 if request.config.getoption("--sanitizer") is None else 10
    relay = new_relay()
    relay.rule = lambda chunk, _: time.sleep(0.5 if len(chunk) > 1000 else 0) or chunk
    first = peers.node(peer_address=relay.address, max_peer_reads=2)
    relay.lead_to(first)
    others = peers.nodes(count, threads=1)
    put(first.client(), text(200))
    first.announce()
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        assert list(pool.map(lambda node: restore(node.client(), text(200)), others)) == [200] * count
    assert first.stat("peer_busy_answers") > 0
    assert first.stat("peer_served_hits") < count / 2
    assert sum(node.stat("peer_served_hits") for node in [first, *others]) == count


def test_a_hit_that_is_nearly_whole_asks_nobody(peers):
    node = peers.node()
    put(node.client(), text(500))
    assert restore(node.client(), text(563)) == 500
    assert node.stat("peer_lookups") == 0
    assert restore(node.client(), text(564)) == 500
    assert (node.stat("peer_lookups"), node.stat("peer_served_hits")) == (1, 0)


def test_namespaces_salts_and_secrets_keep_state_apart(peers, tmp_path):
    (tmp_path / "other").write_text("another secret, long enough")
    writer, reader = peers.nodes(2)
    stranger = peers.node(directory_secret_file=tmp_path / "other")
    salted = sc.Prompt(text(200), salt="a")
    writer.client(namespace="red").put(DENSE, salted, state_of(DENSE, text(200)))
    writer.announce()
    assert stranger.fleet["fleet"] != writer.fleet["fleet"] == reader.fleet["fleet"]
    assert stranger.client(namespace="red").probe(DENSE, salted).tokens == 0
    assert reader.client(namespace="blue").probe(DENSE, salted).tokens == 0
    assert reader.client(namespace="red").probe(DENSE, sc.Prompt(text(200), salt="b")).tokens == 0
    assert reader.client(namespace="red").probe(DENSE, salted).tokens == 200


def test_the_directory_shows_nothing_of_a_prompt(peers, valkey, tmp_path):
    (tmp_path / "other").write_text("another secret, long enough")
    node = peers.node()
    put(node.client(namespace="tenant-name"), text(200))
    node.announce()
    own = set(peers.entries())
    assert node.cli("clear", "--namespace", "cleared-name")[0] == 0
    keys = valkey.call("KEYS", "*")
    held = b"".join(key + (b"" if key in own else valkey.call("GET", key)) for key in keys)
    for secret in (
        b"tenant-name",
        b"cleared-name",
        b"dense",
        DENSE.id[:16].encode(),
        np.array(text(4), "u4").tobytes(),
    ):
        assert secret not in held
    assert [key for key in keys if valkey.call("TTL", key) < 0] == valkey.call("KEYS", "sc:clears:*")

    stranger = peers.node(directory_secret_file=tmp_path / "other")
    put(stranger.client(namespace="tenant-name"), text(200))
    stranger.announce()
    assert len(peers.entries()) == 2 * len(own) == 8


def test_a_daemon_that_does_not_listen_only_pulls(peers):
    writer, reader = peers.node(), peers.node(listen="off")
    put(writer.client(), text(200))
    writer.announce()
    assert restore(reader.client(), text(200)) == 200
    assert "doesn't serve them" in reader.cli("status")[1]
    assert f"peers connect to {writer.admin.status()['listen']}" in writer.cli("status")[1]


def test_a_pulled_copy_expires_when_the_holders_would(peers):
    writer, reader = peers.nodes(2, time_to_live="1h")
    put(writer.client(), text(200))
    writer.announce()
    time.sleep(3)
    reader.client().prefetch(DENSE, text(200))
    wait_for(lambda: reader.stat("peer_pulls") == 1)
    held, pulled = (
        datetime.fromisoformat(node.admin.list()["prefixes"][0]["last_used"]) for node in (writer, reader)
    )
    assert abs((pulled - held).total_seconds()) < 3


def test_a_prefetch_pulls(peers):
    writer, reader = peers.nodes(2)
    put(writer.client(), text(200))
    writer.announce()
    reader.client().prefetch(DENSE, text(200))
    wait_for(lambda: reader.stat("peer_pulls") == 1)
    writer.stop()
    assert restore(reader.client(), text(200)) == 200


def test_peers_come_first_and_the_bucket_has_the_rest(peers, fleet, server):
    gone = fleet.node()
    put(gone.client(), text(10 * BLOCK))
    put_blocks(gone.client(), range(8))
    gone.settle()
    gone.stop()
    bucket = server.settings(fleet.prefix) | {"s3_lookup_timeout": "20s"}
    holder, reader = peers.nodes(2, **bucket)
    put(holder.client(), text(6 * BLOCK))
    put_blocks(holder.client(), range(4))
    holder.announce()

    assert restore(reader.client(), text(6 * BLOCK)) == 6 * BLOCK
    assert (reader.stat("peer_pulls"), reader.stat("s3_lookups")) == (1, 0)
    assert restore(reader.client(), text(12 * BLOCK)) == 10 * BLOCK
    assert restore_blocks(reader.client(), range(8)) == [BLOCK] * 8
    assert reader.stat("peer_pulled_bytes") == DENSE.size(10 * BLOCK).raw_bytes

    peers.valkey.kill()
    assert restore(holder.client(), text(12 * BLOCK)) == 10 * BLOCK
