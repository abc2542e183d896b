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
    assert (status, answer["removed_files"], answer["bucket"]) == (0, 1, None)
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


def test_fresh_uploads_stay_when_an_eviction_copies_their_file(fleet):
    node = fleet.node(s3_poll_interval="1s")  # a poll deletes the uploads since the last one that are evicted
    other = PROMPT[: 2 * BLOCK] + text(200, 1)
    share(node, PROMPT)
    share(node, other)
    evict(node, "prefix")
    requests = node.stat("s3_requests")
    wait_for(lambda: node.stat("s3_requests") >= requests + 3)
    assert restore(fleet.node().client(), other) == len(other)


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


def leave_state_on_an_evicted_writers(fleet, proxy, build):
    """The daemon that evicts the writer can't delete, and forgets by a restart that it had to."""
    node = fleet.node(proxy)
    build(node)
    node.settle()
    proxy.spoil(refuse, lambda request: request.method == "DELETE")
    assert node.cli("evict", "--writer", "bad")[0] == 3
    node.stop()


@pytest.mark.parametrize("then", ["replaced", "put again", "collected", "held locally", "evicted again"])
def test_what_was_built_on_an_evicted_writer_is_void_without_the_sweep(fleet, proxy, then):
    def build(node):
        share(node, text(200, 1))
        share(node, PROMPT[:BLOCK], name="bad")
        share(node, PROMPT)

    leave_state_on_an_evicted_writers(fleet, proxy, build)
    if then == "held locally":
        proxy.spoil(refuse, lambda request: request.method == "PUT")
        node = fleet.node(proxy)
        put(node.client(), PROMPT[: 2 * BLOCK], writer=1)
        assert restore(node.client(), PROMPT, writer=1) == 2 * BLOCK
        return
    node = fleet.node()
    length = 300 if then == "put again" else BLOCK
    share(node, PROMPT[:length], writer=1)
    if then == "collected":
        assert node.admin.gc()["removed_objects"] == 4
    if then == "evicted again":
        assert fleet.node(proxy).cli("evict", "--writer", "bad")[0] == 3
    assert restore(fleet.node().client(), PROMPT, writer=1) == length
    assert restore(fleet.node().client(), text(200, 1)) == 200


def test_keyed_blocks_on_an_evicted_writers_are_void_without_the_sweep(fleet, proxy):
    def build(node):
        put_blocks(node.client(name="bad"), [0])
        put_blocks(node.client(), [0, 1, 2])
        put_blocks(node.client(), [7, 8])

    leave_state_on_an_evicted_writers(fleet, proxy, build)
    assert restore_blocks(fleet.node().client(), [2, 8]) == [0, BLOCK]
    node = fleet.node()
    put_blocks(node.client(), [0, 1])
    node.settle()
    assert restore_blocks(fleet.node().client(), [0, 1, 2]) == [BLOCK, BLOCK, 0]


def test_a_put_after_a_writers_eviction_spares_other_prompts_on_its_blocks(fleet):
    node = fleet.node()
    share(node, PROMPT)
    evict(node, "writer")
    share(node, PROMPT[: 2 * BLOCK] + text(100, 1))
    assert restore(fleet.node().client(), PROMPT) == 300


@pytest.mark.parametrize("fault", ["none", "one block", "aged out", "list of clears", "listing"])
def test_prompts_that_share_only_the_first_token_stay(fleet, proxy, server, fault):
    first, second = fleet.node(proxy), fleet.node()
    prompt = PROMPT[:40] if fault == "one block" else PROMPT
    other = PROMPT[:1] + text(200, 1)
    share(second, other)
    if fault == "aged out":
        for key in state_objects(fleet):
            server.delete(key)
    share(first, prompt)
    prefix = prefix_id(first, prompt)
    is_spoiled = {
        "list of clears": lambda request: request.is_poll,
        "listing": lambda request: request.is_listing,
    }
    proxy.spoil(refuse, is_spoiled.get(fault, lambda _: False))
    assert first.cli("evict", prefix)[0] == (3 if fault in is_spoiled else 0)
    proxy.heal()
    first.settle()
    second.admin.gc()  # which polls first
    assert restore(fleet.node().client(), prompt) < len(prompt)
    if fault != "aged out":
        assert restore(fleet.node().client(), other) == len(other)
    second.admin.drain()
    assert restore(second.client(), other) == len(other)


def test_an_eviction_that_could_not_learn_what_is_shared_says_so(fleet, proxy):
    node, other = fleet.node(proxy), PROMPT[: 2 * BLOCK] + text(100, 1)
    share(fleet.node(), other)
    share(node, PROMPT)
    prefix = prefix_id(node, PROMPT)
    refusals = iter([True])
    proxy.spoil(refuse, lambda request: request.is_listing and next(refusals, False))
    status, said = node.cli("evict", prefix)
    assert restore(fleet.node().client(), other) == len(other)
    assert (status, "only from this daemon" in said) == (3, True)
    assert node.admin.list()["prefixes"] == []


@pytest.mark.parametrize("how", ["prefix", "writer", "clear"])
def test_a_daemon_that_may_not_write_still_follows_the_fleet(fleet, proxy, how):
    writer, reader = fleet.node(), fleet.node(proxy)
    proxy.spoil(refuse, lambda request: request.method in ("PUT", "DELETE"))
    share(writer, PROMPT, name="bad")
    share(writer, PROMPT, HYBRID)
    assert (restore(reader.client(), PROMPT), restore(reader.client(), PROMPT, HYBRID)) == (300, 300)
    words = {
        "prefix": ["evict", prefix_id(reader, PROMPT)],
        "writer": ["evict", "--writer", "bad"],
        "clear": ["clear", "--namespace", "other"],
    }
    assert reader.cli(*words[how])[0] == 3
    writer.admin.clear(all=True)
    wait_for(lambda: restore(reader.client(), PROMPT, HYBRID) == 0, 5)
    assert reader.bucket["pending_clears"] == 1
    if how != "writer":
        share(writer, PROMPT, HYBRID, writer=1)
        time.sleep(0.4)  # over three polls, after which a daemon that can't sync doesn't fetch
        assert restore(reader.client(), PROMPT, HYBRID, writer=1) == 300
    proxy.heal()
    reader.settle()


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
    put(node.client(), text(100, 1), writer=1)
    proxy.heal()
    node.settle()
    blocks_left = 0 if how == "writer" else 4  # the bucket couldn't be asked what else they serve
    assert restore(fleet.node().client(), PROMPT) == blocks_left * BLOCK
    assert restore(fleet.node().client(), text(100, 1), writer=1) == 100
    wait_for(lambda: len(state_objects(fleet)) == blocks_left + 2)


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
    fetched = proxy.deliver_blocks_late()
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


def test_a_hit_renews_each_manifest_at_its_own_length(fleet):
    node, other = fleet.node(time_to_live="3s"), fleet.node(time_to_live="3s")
    manifests = [DENSE, HYBRID, KINDS["windowed"]]
    for manifest in manifests:
        put(node.client(), PROMPT[:200], manifest)
        put(node.client(), PROMPT, manifest)
    alone = KINDS["recurrent"]
    put(node.client(), PROMPT[:200], alone)
    put(node.client(), PROMPT, alone)
    asked = PROMPT[:250] + text(10, 1)  # its rows match further than its checkpoint

    def hits(daemon):
        return restore(daemon.client(), asked, *manifests), restore(daemon.client(), asked, alone)

    until = time.monotonic() + 3.5
    while time.monotonic() < until:
        assert hits(node) == (200, 200)
        time.sleep(0.1)
    assert hits(other) == (200, 200)
