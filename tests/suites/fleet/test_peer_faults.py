"""A peer or a directory that is dead, slow or wrong costs a hit, and nothing else."""

import concurrent.futures
import random
import threading
import time

import pytest
from engine_support import stalled
from states import BLOCK, DENSE, put, put_blocks, restore, restore_blocks, text
from support import wait_for
from test_peers import WIDE


def holder_of(peers, prompt, manifest=DENSE, **settings):
    node = peers.node(**settings)
    put(node.client(), prompt, manifest)
    node.announce()
    return node


def holder_behind(relay, peers, prompt, manifest=DENSE, **settings):
    node = holder_of(peers, prompt, manifest, peer_address=relay.address, **settings)
    relay.lead_to(node)
    return node


def assert_serves_alone(node, seed):
    assert restore(node.client(), text(300, seed)) == 0
    put(node.client(), text(300, seed))
    assert restore(node.client(), text(500, seed)) == 300


def test_another_holder_stands_in_for_a_dead_one(peers):
    dead, alive = holder_of(peers, text(10 * BLOCK)), holder_of(peers, text(5 * BLOCK))
    dead.kill()
    reader = peers.node()
    assert restore(reader.client(), text(10 * BLOCK)) == 5 * BLOCK
    assert (reader.stat("peer_failed_pulls"), alive.stat("peer_served_hits")) == (1, 1)
    assert "a pull from 127.0.0.1" in reader.cli("status")[1]

    dead.start().announce()
    assert restore(reader.client(), text(10 * BLOCK)) == 10 * BLOCK


def test_a_stopped_holder_is_not_asked_and_its_entries_go(peers):
    holder_of(peers, text(4 * BLOCK)).stop()
    reader = peers.node()
    assert len(peers.entries()) == 4
    assert restore(reader.client(), text(4 * BLOCK)) == 0
    assert (reader.stat("peer_failed_pulls"), peers.entries()) == (0, [])


def test_a_living_holder_is_found_among_the_entries_of_dead_ones(peers, valkey):
    holder_of(peers, text(BLOCK))
    valkey.call("SADD", *peers.entries(), *(f"{number:016x}" for number in range(24)))
    assert restore(peers.node().client(), text(BLOCK)) == BLOCK


def test_a_stalled_holder_is_left_alone_for_a_while(peers):
    holder, reader = holder_of(peers, text(300)), peers.node(peer_lookup_timeout="2s")
    with stalled(holder):
        assert [restore(reader.client(), text(300)) for _ in range(20)] == [0] * 20
        wait_for(lambda: "timed out" in (reader.fleet["pull_failure"] or ""))
        assert reader.stat("peer_failed_pulls") < 10
        assert_serves_alone(reader, 1)
    wait_for(lambda: restore(reader.client(), text(300)) == 300)


def test_what_a_holder_loses_is_withdrawn(peers):
    holder, reader = holder_of(peers, text(4 * BLOCK)), peers.node()
    assert holder.cli("evict", "--local", holder.client().probe(DENSE, text(4 * BLOCK)).prefix_id)[0] == 0
    wait_for(lambda: not peers.entries())
    assert restore(reader.client(), text(4 * BLOCK)) == 0


def test_a_stale_entry_is_withdrawn_when_it_is_followed(peers, new_relay):
    relay = new_relay()
    holder = holder_behind(relay, peers, text(4 * BLOCK))
    holder.wipe()
    relay.lead_to(holder.start())
    reader = peers.node()
    assert len(peers.entries()) == 4
    assert restore(reader.client(), text(4 * BLOCK)) == 0
    wait_for(lambda: not peers.entries())
    assert reader.stat("peer_failed_pulls") == 0


def flip_at(place):
    def rule(chunk, offset):
        if offset <= place < offset + len(chunk):
            return (
                chunk[: place - offset] + bytes([chunk[place - offset] ^ 0x10]) + chunk[place - offset + 1 :]
            )
        return chunk

    return rule


SPOILERS = {
    "a bit of the welcome": flip_at(30),
    "a bit of the footers": flip_at(400),
    "a bit of the rows": flip_at(3_000_000),
    "zeros": lambda chunk, offset: bytes(len(chunk)) if offset > 1_000_000 else chunk,
    "hangs up": lambda chunk, offset: None if offset > 1_000_000 else chunk,
    "falls silent": lambda chunk, offset: b"" if offset > 1_000_000 else chunk,
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_spoilt_transfer_gives_no_wrong_bytes_and_costs_the_holder_nothing(peers, new_relay, fault):
    relay = new_relay()
    holder, reader = holder_behind(relay, peers, text(1500), WIDE), peers.node()
    relay.rule = SPOILERS[fault]
    assert restore(reader.client(), text(1500), WIDE) < 1500
    assert reader.stat("peer_failed_pulls") == 1
    relay.heal()
    wait_for(lambda: restore(reader.client(), text(1500), WIDE) == 1500)
    assert holder.stat("damaged_files") == 0


def test_a_holder_drops_a_file_that_a_peer_finds_rotten(peers):
    holder, reader = holder_of(peers, text(1500), WIDE), peers.node()
    file = max(
        (path for path in holder.directory.glob("blocks/**/*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )
    with file.open("r+b") as content:
        content.seek(5000)
        content.write(b"rotten")
    assert restore(reader.client(), text(1500), WIDE) < 1500
    wait_for(lambda: holder.stat("damaged_files") == 1)


def test_a_lookup_does_not_wait_for_a_slow_pull_which_goes_on(peers, new_relay):
    relay, may_pass = new_relay(), threading.Event()
    holder = holder_behind(relay, peers, text(1500), WIDE, max_peer_reads=1)
    reader = peers.node()
    relay.rule = lambda chunk, offset: chunk if offset < 100_000 or may_pass.wait(30) else None
    assert restore(reader.client(lookup_timeout=1), text(1500), WIDE) == 0
    assert reader.stat("peer_late_lookups") == 1
    may_pass.set()
    wait_for(lambda: restore(reader.client(), text(1500), WIDE) == 1500)
    assert restore(holder.client(), text(1500), WIDE) == 1500


def test_a_reader_that_stalls_gives_up_its_place_and_delays_no_engine(peers, new_relay):
    relay, has_begun, may_pass = new_relay(), threading.Event(), threading.Event()
    holder = holder_behind(relay, peers, text(1500), WIDE, max_peer_reads=1)
    put(holder.client(), text(300))
    holder.announce()
    slow, other = peers.nodes(2)
    relay.rule = lambda chunk, offset: (
        chunk if offset < 100_000 or has_begun.set() or may_pass.wait(30) else None
    )
    slow.client().prefetch(WIDE, text(1500))
    assert has_begun.wait(30)
    with stalled(slow):
        assert restore(holder.client(), text(1500), WIDE) == 1500
        assert restore(other.client(), text(300)) == 300
    may_pass.set()
    assert holder.stat("peer_busy_answers") > 0


@pytest.mark.parametrize("fault", ["killed", "flushed"])
def test_daemons_announce_again_to_a_directory_that_lost_everything(peers, valkey, fault):
    holder, reader = holder_of(peers, text(4 * BLOCK)), peers.node()
    put_blocks(holder.client(), range(3))
    holder.announce()
    if fault == "killed":
        valkey.kill()
        wait_for(lambda: reader.stat("directory_paused") == 1)
        assert "directory fails" in reader.cli("status")[1]
        assert_serves_alone(holder, 1)
        late = peers.node()
        assert_serves_alone(late, 2)
        valkey.start()
        wait_for(
            lambda: restore(reader.client(), text(300, 1)) == restore(reader.client(), text(300, 2)) == 300
        )
    else:
        valkey.call("FLUSHALL")
    wait_for(lambda: restore(reader.client(), text(4 * BLOCK)) == 4 * BLOCK)
    wait_for(lambda: restore_blocks(reader.client(), range(3)) == [BLOCK] * 3)


def test_lookups_stop_asking_a_stalled_directory(peers, valkey):
    holder, reader = holder_of(peers, text(300)), peers.node(peer_lookup_timeout="2s")
    with stalled(valkey):
        assert_serves_alone(reader, 1)
        wait_for(lambda: "can't use the directory" in reader.log)
        asked = reader.stat("peer_lookups")
        assert restore(reader.client(), text(300)) == 0
        assert reader.stat("peer_lookups") == asked
        assert_serves_alone(holder, 2)
        holder.stop()
        holder.start()
    wait_for(lambda: restore(reader.client(), text(300)) == restore(reader.client(), text(300, 2)) == 300)


def test_a_full_directory_still_serves_what_it_has(peers, valkey):
    holder, reader = holder_of(peers, text(300)), peers.node()
    valkey.call("CONFIG", "SET", "maxmemory", 1)
    put(holder.client(), text(300, 1))
    wait_for(lambda: "OOM" in (holder.fleet["failure"] or ""))
    assert restore(reader.client(), text(300)) == 300
    valkey.call("CONFIG", "SET", "maxmemory", 0)
    wait_for(lambda: restore(reader.client(), text(300, 1)) == 300)


def test_a_directory_that_keeps_losing_an_address_is_not_flooded(peers, valkey):
    holder = peers.node()
    for first in range(0, 20_000, 1000):
        put_blocks(holder.client(), range(first, first + 1000), tokens=1)
    holder.announce()
    (address,) = valkey.call("KEYS", "sc:at:*")
    quiet_polls = 0

    def pauses_for_three_seconds():
        nonlocal quiet_polls
        before = holder.stat("directory_commands")
        valkey.call("DEL", address)
        time.sleep(0.5)
        quiet_polls = quiet_polls + 1 if holder.stat("directory_commands") - before < 100 else 0
        return quiet_polls == 6

    wait_for(pauses_for_three_seconds)


def test_a_forged_address_is_never_dialled(peers, valkey, new_relay):
    trap, holder = new_relay(), holder_of(peers, text(300))
    (address,) = valkey.call("KEYS", "sc:at:*")
    holder.kill()
    valkey.call("SET", address, trap.address)
    valkey.call("SET", "sc:at:0123456789abcdef", trap.address)
    for key in peers.entries():
        valkey.call("SADD", key, "0123456789abcdef", trap.address)
    assert restore(peers.node().client(), text(300)) == 0
    assert trap.connections == 0


def test_a_true_address_outside_peer_networks_is_never_dialled(peers, new_relay):
    relay = new_relay()
    holder_behind(relay, peers, text(300))
    reader = peers.node(peer_networks="127.0.0.2", listen="off")
    assert restore(reader.client(), text(300)) == 0
    assert relay.connections == 0
    assert "outside peer_networks" in reader.fleet["pull_failure"]
    # That it may not go there is no news about the holder.
    assert restore(peers.node().client(), text(300)) == 300


def test_swapped_and_spoilt_values_give_no_wrong_bytes(peers, valkey):
    first, _ = holder_of(peers, text(300)), holder_of(peers, text(300, 1))
    keys = peers.entries()
    holders = {holder for key in keys for holder in valkey.call("SMEMBERS", key)}
    for key in keys:
        (own,) = valkey.call("SMEMBERS", key)
        valkey.call("SADD", key, *(holders - {own}))
        valkey.call("SREM", key, own)
    reader = peers.node()
    assert [restore(reader.client(), text(300, seed)) for seed in (0, 1)] == [0, 0]

    put(reader.client(), text(300, 2))
    for key in valkey.call("KEYS", "*"):
        valkey.call("SET", key, b"\xff" * 100)
    assert restore(peers.node().client(), text(300)) in (0, 300)
    assert_serves_alone(first, 3)


def test_a_directory_that_answers_nonsense(peers, valkey, new_relay):
    relay, noise = new_relay(valkey.port), random.Random(1)
    holder_of(peers, text(300))
    reader = peers.node(directory=f"valkey://{relay.address}", peer_lookup_timeout="1s")
    lies = [
        b"*2147483647\r\n",
        b"$9999999999\r\n",
        b"*1\r\n" * 1000,
        b"-MOVED 1 127.0.0.1:1\r\n",
        b":1\r\n",
        b"\x1b[2J\r\n",
    ]
    for seed, lie in enumerate([*lies, noise.randbytes(500)], 1):
        relay.heal()
        wait_for(lambda: not reader.fleet["failure"])
        relay.rule = lambda *_, lie=lie: lie
        assert_serves_alone(reader, seed)
    assert "\x1b" not in reader.log
    relay.heal()
    wait_for(lambda: restore(reader.client(), text(300)) == 300)


def test_four_daemons_give_right_bytes_while_each_part_is_killed_and_stalled(peers, valkey):
    nodes = peers.nodes(4, capacity="16MiB", peer_lookup_timeout="1s")
    is_done, may_use = threading.Event(), [threading.Lock() for _ in nodes]

    def work(number):
        dice = random.Random(number)
        while not is_done.is_set():
            prompt = text(dice.randrange(100, 8000), dice.randrange(20))
            with may_use[number]:
                if restore(nodes[number].client(), prompt) < len(prompt):
                    put(nodes[number].client(), prompt)
            time.sleep(0.001)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work, number) for number in range(4)]
        try:
            for node, lock in zip(nodes, may_use, strict=True):
                with lock:
                    with stalled(node):
                        time.sleep(0.5)
                    node.kill()
                    node.start()
                with stalled(valkey):
                    time.sleep(0.3)
                valkey.call("FLUSHALL")
                time.sleep(0.5)
            wait_for(lambda: all(node.stat("peer_pulls") for node in nodes))
        finally:
            is_done.set()
    assert [worker.result() for worker in workers] == [None] * 4
    assert [node.stat("damaged_files") for node in nodes] == [0] * 4
