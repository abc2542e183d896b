"""Clears and evictions reach a fleet that has no bucket, and answer in time when they can't."""

import pytest
from engine_support import stalled
from states import BLOCK, DENSE, put, restore, text
from support import wait_for

import statecache


def spread(nodes, prompt, **options):
    def reaches(node):
        # A daemon that is still applying a removal fails a new put or takes it too, and pulls nothing.
        try:
            put(nodes[0].client(**options), prompt)
        except statecache.Error as error:
            if not any(words in str(error) for words in ("put was in flight", "prefix is being evicted")):
                raise
        nodes[0].announce()
        return restore(node.client(**options), prompt) == len(prompt)

    for node in nodes[1:]:
        wait_for(lambda node=node: reaches(node))


def removal(kind, node):
    if kind == "prefix":
        return ["evict", node.client().probe(DENSE, text(4 * BLOCK)).prefix_id]
    return {"clear": ["clear", "--namespace", "default"], "writer": ["evict", "--writer", "bad"]}[kind]


KINDS = ["clear", "prefix", "writer"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_removal_reaches_every_daemon_and_spares_the_rest(peers, kind):
    *nodes, absent = peers.nodes(4)
    spread([*nodes, absent], text(4 * BLOCK), name="bad")
    spread([*nodes, absent], text(BLOCK, 1), namespace="other")
    absent.stop()
    status, said = nodes[1].cli(*removal(kind, nodes[1]))
    assert (status, "reached the directory" in said) == (0, True)

    # The others may not have heard yet, and still nothing comes back from them.
    assert restore(nodes[1].client(), text(4 * BLOCK)) == 0
    nodes.append(absent.start())
    assert restore(absent.client(), text(4 * BLOCK)) == 0
    for node in nodes:
        wait_for(lambda node=node: restore(node.client(), text(4 * BLOCK)) == 0)
        assert restore(node.client(namespace="other"), text(BLOCK, 1)) == BLOCK
    spread(nodes, text(4 * BLOCK), name="bad")


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_pulled_from_a_daemon_that_has_not_heard(peers, valkey, new_relay, kind):
    relay = new_relay(valkey.port)
    deaf, node = peers.node(directory=f"valkey://{relay.address}"), peers.node()
    spread([deaf, node], text(4 * BLOCK), name="bad")
    relay.rule = lambda *_: None
    assert node.cli(*removal(kind, node))[0] == 0
    assert restore(node.client(), text(4 * BLOCK)) == 0
    assert restore(deaf.client(), text(4 * BLOCK)) == 4 * BLOCK
    assert (deaf.stat("peer_served_hits"), node.stat("peer_failed_pulls")) == (1, 0)
    relay.heal()
    wait_for(lambda: restore(deaf.client(), text(4 * BLOCK)) == 0)


def test_an_evicted_chat_goes_from_every_daemon_that_it_passed_through(peers):
    *nodes, bystander = peers.nodes(4)
    other_chat = text(2 * BLOCK) + text(200, 1)
    put(bystander.client(), other_chat)
    for node, length in zip(nodes, [500, 1330, 1400], strict=True):
        restore(node.client(), text(length))
        put(node.client(), text(length))
        node.announce()
    assert nodes[2].cli("evict", nodes[2].client().probe(DENSE, text(1400)).prefix_id)[0] == 0
    assert restore(nodes[2].client(), text(1400)) <= 2 * BLOCK
    for node in nodes[:2]:
        wait_for(lambda node=node: node.stat("stored_bytes") == 0)
    assert restore(bystander.client(), other_chat) == len(other_chat)


def test_a_clear_outlasts_a_change_of_the_secret(peers, tmp_path):
    node, absent = peers.nodes(2)
    spread([node, absent], text(300))
    absent.stop()
    assert node.cli("clear", "--all")[0] == 0
    node.stop()
    (tmp_path / "secret").write_text("a new secret, long enough")
    node.start()
    absent.start().announce()
    assert (restore(node.client(), text(300)), restore(absent.client(), text(300))) == (0, 0)


def test_a_clear_waits_for_the_directory_across_a_restart(peers, valkey):
    node, other = peers.nodes(2)
    spread([node, other], text(300))
    with stalled(valkey):
        status, answer = node.cli("clear", "--all", "--json")
        assert (status, answer["directory"]["reached"], answer["bucket"]) == (3, False, None)
        assert "waiting: 1 clear" in node.cli("status")[1]
        node.kill()
    node.start()
    wait_for(lambda: restore(other.client(), text(300)) == 0)
    assert (restore(node.client(), text(300)), node.fleet["pending_clears"]) == (0, 0)


@pytest.mark.parametrize("fault", ["flushed", "forged"])
def test_the_daemons_restore_the_list_of_clears(peers, valkey, fault):
    node, absent = peers.nodes(2)
    spread([node, absent], text(300))
    absent.stop()
    assert node.cli("clear", "--all")[0] == 0
    put(node.client(), text(300, 1))
    (key,) = valkey.call("KEYS", "sc:clears:*")
    sound = valkey.call("GET", key)
    spoilt = {"flushed": b"", "forged": b"x" + sound[1:-1]}[fault]
    valkey.call(*(["SET", key, spoilt] if spoilt else ["FLUSHALL"]))
    wait_for(lambda: len(valkey.call("GET", key) or b"") == len(sound))
    assert restore(absent.start().client(), text(300)) == 0
    assert restore(node.client(), text(300, 1)) == 300


def test_with_a_bucket_the_directory_passes_a_clear_on_before_the_next_poll(peers, fleet, server):
    server.wait_for_puts()
    nodes = peers.nodes(2, **server.settings(fleet.prefix), s3_poll_interval="1h")
    spread(nodes, text(300))
    assert "reached the bucket" in nodes[0].cli("clear", "--all")[1]
    wait_for(lambda: restore(nodes[1].client(), text(300)) == 0)
    spread(nodes, text(300))


def test_gc_needs_a_bucket(peers):
    status, said = peers.node().cli("gc")
    assert (status, "s3_url is off" in said) == (2, True)


def test_a_clear_answers_while_the_bucket_stalls_and_lands_later(fleet, proxy):
    node, other = fleet.node(proxy), fleet.node()
    put(node.client(), text(300))
    node.settle()
    assert restore(other.client(), text(300)) == 300
    proxy.spoil(proxy.hold)
    status, said = node.cli("clear", "--all")
    assert status == 3
    assert "the daemon keeps trying: the bucket didn't answer within 10 s" in said
    assert (restore(node.client(), text(300)), node.bucket["pending_clears"]) == (0, 1)
    proxy.heal()
    wait_for(lambda: restore(other.client(), text(300)) == 0)
    wait_for(lambda: not fleet.objects())
