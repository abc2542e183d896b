"""What evict removed, or what expired, stays gone on every daemon."""

import json
import struct
import time

import pytest
from proxy import s3_error
from states import BLOCK, DENSE, HYBRID, KINDS, put, put_blocks, restore, restore_blocks, text
from support import wait_for

PROMPT = text(300)


def refuse(_):
    return s3_error(403, "AccessDenied")


def prefix_id(node, prompt, manifest=DENSE):
    return node.client().probe(manifest, prompt).prefix_id


def share(node, *arguments, name="good", **options):
    put(node.client(name=name), *arguments, **options)
    node.settle()


def state_objects(fleet):
    return fleet.objects("b") | fleet.objects("c") | fleet.objects("k")


def evict(node, how, prompt=PROMPT, manifest=DENSE):
    if how == "writer":
        return node.admin.evict(writer="bad")
    return node.admin.evict(prefix_id(node, prompt, manifest))


@pytest.mark.parametrize("how", ["prefix", "writer"])
@pytest.mark.parametrize("manifest", KINDS.values(), ids=KINDS)
def test_an_eviction_reaches_the_bucket_and_every_daemon(fleet, how, manifest):
    first, second, stopped = fleet.node(), fleet.node(), fleet.node()
    share(first, text(200, 1), manifest)
    others = state_objects(fleet)
    share(first, PROMPT, manifest, name="bad")
    for node in (second, stopped):
        assert restore(node.client(), PROMPT, manifest) == 300
    stopped.stop()
    evicted = state_objects(fleet).keys() - others.keys()

    answer = evict(first, how, manifest=manifest)
    assert restore(first.client(), PROMPT, manifest) == 0
    assert (answer["bucket"]["reached"], answer["bucket"]["error"]) == (True, None)
    assert answer["bucket"]["removed_objects"] == len(evicted)
    assert state_objects(fleet) == others
    wait_for(lambda: restore(second.client(), PROMPT, manifest) == 0)
    stopped.start()
    wait_for(lambda: restore(stopped.client(), PROMPT, manifest) == 0)
    new = fleet.node()
    assert restore(new.client(), PROMPT, manifest) == 0
    assert restore(new.client(), text(200, 1), manifest) == 200

    share(second, PROMPT, manifest, writer=1, name="bad")  # repaired, under its old name
    for node in (first, stopped, new):
        assert restore(node.client(), PROMPT, manifest, writer=1) == 300


def test_the_command_line_evicts_a_prompt_from_the_fleet(fleet, tmp_path):
    node = fleet.node()
    share(node, PROMPT)
    (tmp_path / "manifest.json").write_text(DENSE.to_json())
    (tmp_path / "tokens.json").write_text(json.dumps(PROMPT))
    words = ["evict", "--manifest", tmp_path / "manifest.json", "--tokens", tmp_path / "tokens.json"]
    words += ["--connect", node.address]
    status, said = node.cli(*words)
    assert (status, restore(node.client(), PROMPT)) == (0, 0)
    assert "reached the bucket" in said

    share(node, PROMPT)
    status, answer = node.cli(*words, "--local", "--json")
    assert (status, answer["removed_files"], answer["bucket"]) == (0, 5, None)
    assert restore(node.client(), PROMPT) == 300
    assert node.admin.evict(writer="good", local=True)["removed_files"] == 5
    assert restore(node.client(), PROMPT) == 300


@pytest.mark.parametrize("shared", [2 * BLOCK, 2 * BLOCK + 20])
def test_blocks_that_serve_another_daemons_prompt_stay(fleet, shared):
    first, second = fleet.node(), fleet.node()
    other = PROMPT[:shared] + text(200, 1)
    share(first, PROMPT)
    share(second, other)
    evict(first, "prefix")
    new = fleet.node()
    assert restore(new.client(), other) == len(other)
    for node in (first, new):
        assert 2 * BLOCK <= restore(node.client(), PROMPT) <= -(-shared // BLOCK) * BLOCK


def test_a_daemon_that_cut_the_block_elsewhere_evicts_it_too(fleet):
    first, second = fleet.node(), fleet.node()
    share(first, PROMPT[:100] + text(10, 1))
    share(first, PROMPT)  # a node from token 100 on
    share(second, PROMPT)  # one from 64 on
    evict(first, "prefix")
    wait_for(lambda: restore(second.client(), PROMPT) <= 100)
    assert restore(fleet.node().client(), PROMPT[:100] + text(10, 1)) == 110


@pytest.mark.parametrize("how", ["prefix", "writer"])
def test_what_others_built_on_it_goes_too(fleet, how):
    first, second = fleet.node(), fleet.node()
    share(first, text(2 * BLOCK), name="bad")
    assert restore(second.client(), PROMPT) == 2 * BLOCK
    share(second, PROMPT)
    evict(first, how, text(2 * BLOCK))
    assert state_objects(fleet) == {}
    share(first, text(2 * BLOCK))
    assert restore(fleet.node().client(), PROMPT) == 2 * BLOCK


def test_a_writer_is_evicted_from_a_daemon_that_has_none_of_its_state(fleet):
    first, second = fleet.node(), fleet.node()
    share(first, text(BLOCK), HYBRID)
    share(first, PROMPT, HYBRID, name="bad")
    assert evict(second, "writer")["removed_files"] == 0
    wait_for(lambda: restore(first.client(), PROMPT, HYBRID) == BLOCK)
    assert restore(second.client(), PROMPT, HYBRID) == BLOCK


def test_keyed_blocks(fleet):
    first, second = fleet.node(), fleet.node()
    put_blocks(first.client(), [0])
    first.settle()
    (root,) = first.admin.list()["prefixes"]
    put_blocks(second.client(), [0, 1, 2, 3])
    put_blocks(second.client(), [7])
    second.settle()
    first.admin.evict(root["id"])
    for node in (first, second, fleet.node()):
        wait_for(lambda node=node: restore_blocks(node.client(), [0, 1, 2, 3, 7]) == [0, 0, 0, 0, BLOCK])


@pytest.mark.parametrize("how", ["prefix", "writer"])
def test_an_eviction_that_does_not_reach_the_bucket_says_so_and_is_sent_later(fleet, proxy, how):
    node = fleet.node(proxy)
    share(node, PROMPT, name="bad")
    words = ["--writer", "bad"] if how == "writer" else [prefix_id(node, PROMPT)]
    proxy.spoil(refuse, lambda request: request.method == "PUT")
    status, said = node.cli("evict", *words)
    assert (status, "AccessDenied" in said) == (3, True)
    node.kill()
    assert node.start().bucket["pending_clears"] >= 1
    assert restore(node.client(), PROMPT) == 0
    put(node.client(), text(100), writer=1)
    proxy.heal()
    node.settle()
    assert restore(fleet.node().client(), PROMPT, writer=1) == 100
    wait_for(lambda: len(state_objects(fleet)) == 2)


@pytest.mark.parametrize("how", ["prefix", "writer"])
@pytest.mark.parametrize("writer_is", ["cut off", "killed", "uploading", "not polling"])
def test_the_queue_of_another_daemon_brings_nothing_back(fleet, proxy, how, writer_is):
    first = fleet.node()
    writer = fleet.node(proxy, s3_poll_interval="1h" if writer_is == "not polling" else "100ms")
    share(writer, text(10, 1))
    is_held = writer_is in ("uploading", "not polling")
    proxy.spoil(proxy.hold if is_held else refuse, lambda request: not is_held or request.method == "PUT")
    proxy.take()
    put(writer.client(name="bad"), PROMPT, sync=True)
    if is_held:
        wait_for(lambda: any(request.method == "PUT" for request in proxy.requests))
    if writer_is == "killed":
        writer.kill()
    if how == "prefix":
        share(first, PROMPT)
    evict(first, how)
    proxy.heal()
    writer.start().settle()
    for node in (first, fleet.node()):
        assert restore(node.client(), PROMPT) == 0
    if writer_is != "not polling":
        wait_for(lambda: len(state_objects(fleet)) == 1)

    share(first, text(200), writer=1)
    assert restore(fleet.node().client(), PROMPT, writer=1) == 200
    first.admin.gc()
    assert len(state_objects(fleet)) == 1 + 4


def test_a_fetch_in_flight_does_not_outlive_an_eviction(fleet, proxy):
    writer, reader = fleet.node(), fleet.node(proxy)
    share(writer, text(BLOCK), name="bad")
    fetched = []

    def deliver_late(request):
        fetched.append(proxy.forward(request))
        proxy.hold(request)
        return fetched[0]

    proxy.spoil(deliver_late, lambda request: request.method == "GET" and "/b/" in request.path)
    assert restore(reader.client(), text(BLOCK), timeout=0.6) == 0
    wait_for(lambda: fetched)
    evict(writer, "writer")
    wait_for(lambda: "applied other daemons' evictions" in reader.log)
    proxy.heal()
    reader.settle()
    assert restore(reader.client(), text(BLOCK)) == 0


def test_objects_that_could_not_be_deleted_are_void(fleet, proxy):
    node = fleet.node(proxy)
    share(node, PROMPT)
    proxy.spoil(refuse, lambda request: request.method == "DELETE")
    status, said = node.cli("evict", prefix_id(node, PROMPT))
    assert (status, "AccessDenied" in said) == (3, True)
    other = fleet.node()
    share(other, text(2 * BLOCK), writer=1)
    assert restore(fleet.node().client(), PROMPT, writer=1) == 2 * BLOCK
    assert other.admin.gc()["removed_objects"] == 3


def test_the_record_holds_no_tokens_and_is_restored_if_it_is_lost(fleet, server):
    node = fleet.node()
    share(node, PROMPT)
    old = {key: server.get(key) for key in fleet.objects()}
    evict(node, "prefix")
    name = f"{fleet.prefix}/clears"
    record = server.get(name)
    assert not any(struct.pack("<2I", *PROMPT[i : i + 2]) in record for i in range(1, 299))
    for key, data in old.items():
        server.put(key, data)
    server.delete(name)
    wait_for(lambda: server.sizes(name))
    assert restore(fleet.node().client(), PROMPT) == 0


@pytest.mark.parametrize("how", ["prefix", "writer", "clear"])
def test_a_store_that_joins_later_loses_what_it_had_by_then(fleet, how):
    node, joiner = fleet.node(), fleet.node(s3_url=None)
    share(node, PROMPT, name="bad")
    put(joiner.client(name="bad"), PROMPT)
    node.admin.clear(all=True) if how == "clear" else evict(node, how)
    put(joiner.client(name="bad"), text(200, 1))
    joiner.stop()
    joined = fleet.node(directory=joiner.directory)
    wait_for(lambda: restore(joined.client(), PROMPT) == 0, 10)
    assert restore(joined.client(), text(200, 1)) == 200


def test_what_expired_stays_gone(fleet):
    node, lasting = fleet.node(time_to_live="2s"), fleet.node()
    share(lasting, text(200, 1))
    put_blocks(node.client(), [0])
    share(node, PROMPT)
    assert len(state_objects(fleet)) == 4 + 1 + 5
    wait_for(lambda: node.stat("expired_files") == 6)
    for daemon in (node, lasting):
        assert restore(daemon.client(), PROMPT) == 0
        assert restore_blocks(daemon.client(), [0]) == [0]
    assert restore(node.client(), text(200, 1)) == 0  # by the reader's own setting
    assert restore(fleet.node().client(), text(200, 1)) == 200

    share(lasting, PROMPT, writer=1)
    assert restore(fleet.node().client(), PROMPT, writer=1) == 300
    wait_for(lambda: node.admin.gc()["objects"] == 0)


def test_hits_keep_state_from_expiring_in_the_bucket(fleet):
    node, other = fleet.node(time_to_live="3s"), fleet.node(time_to_live="3s")
    share(node, PROMPT)
    until = time.monotonic() + 3.5
    while time.monotonic() < until:
        assert restore(node.client(), PROMPT) == 300
        time.sleep(0.1)
    assert restore(other.client(), PROMPT) == 300
