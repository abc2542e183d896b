"""Feeds and hints, and what the engines' adapters build on them."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from support import fails, invalid, manifest_of, rows

import statecache as sc
from statecache import _announcer
from statecache._announcer import Announcer, Description
from statecache._kv_hints import Hints

PARTS = [manifest_of(block_tokens=8), manifest_of(names=("v",), block_tokens=8)]


def put(client, part, tokens):
    client.put(PARTS[part], tokens, {PARTS[part].tensors[0].name: rows(len(tokens))})


def wait_for(value_of, expected):
    deadline = time.monotonic() + 20
    while value_of() != expected and time.monotonic() < deadline:
        time.sleep(0.02)
    assert value_of() == expected


def test_a_feed_gives_a_snapshot_and_then_changes(daemon):
    client = daemon.client()
    prompt = sc.Prompt(range(12), "salt", [sc.MediaMark(9, 2, b"image")])
    client.put(PARTS[1], prompt, {"v": rows(12)})
    with client.watch(PARTS, salt="salt") as feed:
        reset, first, second = feed.read()
        assert (reset.kind, first.kind, feed.is_current) == ("reset", "stored", True)
        assert (first.part, first.parent, second.parent) == (1, None, first.id)
        assert (second.begin_token, second.end_token, second.token_ids.tolist()) == (8, 12, [8, 9, 10, 11])
        assert (second.marks, second.note) == (prompt.marks, b"")
        assert feed.read() == []
        daemon.admin.evict(first.id)
        assert {(change.kind, change.id) for change in feed.read()} == {
            ("removed", first.id),
            ("removed", second.id),
        }
        daemon.stop()
        with fails("unavailable"):
            feed.read()
    with invalid("the feed is closed"):
        feed.read()


def test_hints_give_the_tokens_that_they_applied_to(client):
    put(client, 0, [*range(20)])
    client.put_blocks(PARTS[0], [sc.KeyedBlock("key", 5, {"k": rows(5)})])
    assert client.retain("a", PARTS[0], range(30), duration=1) == client.prefetch(PARTS[0], range(30)) == 20
    assert (
        client.retain_blocks("a", PARTS[0], ["key", "absent"])
        == client.prefetch_blocks(PARTS[0], ["key"])
        == 5
    )
    client.release("a")
    with invalid("expected 1 to 3600000"):
        client.retain("a", PARTS[0], [1], duration=float("inf"))
    with invalid("name"):
        client.release(7)


class Router:
    """An engine whose pages are single tokens, and all that it has been told."""

    def __init__(self):
        self.pages, self.stores, self.is_on = set(), 0, True

    def is_restoring(self):
        return self.is_on

    def describe(self, change, parent):
        hashes = change.token_ids.tolist()
        return Description(hashes, lambda first, end: (True, hashes[first:end]))

    def removed(self, hashes):
        return False, hashes

    def publish(self, events):
        for is_stored, hashes in events:
            assert all((page in self.pages) != is_stored for page in hashes)
            self.pages = self.pages ^ set(hashes)
            self.stores += is_stored * len(hashes)


def test_a_page_is_announced_while_every_part_has_it(daemon):
    client, router = daemon.client(), Router()
    put(client, 0, [*range(20)])
    announcer = Announcer(client, PARTS, router)
    put(client, 1, [*range(5)])
    wait_for(lambda: router.pages, {*range(5)})
    put(client, 1, [*range(30)])
    wait_for(lambda: router.pages, {*range(20)})
    daemon.admin.evict(client.probe(PARTS[1], range(30)).prefix_id)
    wait_for(lambda: router.pages, set())
    put(client, 1, [*range(12)])
    for turn_off, turn_on in [
        (daemon.stop, daemon.start),
        [lambda: setattr(router, "is_on", not router.is_on)] * 2,
    ]:
        wait_for(lambda: router.pages, {*range(12)})
        turn_off()
        wait_for(lambda: router.pages, set())
        turn_on()
    announcer.close()


def test_everything_is_repeated_for_a_router_that_came_late(client, monkeypatch):
    monkeypatch.setattr(_announcer, "_FIRST_REPEAT_S", 0.05)
    put(client, 0, [*range(20)])
    router = Router()
    announcer = Announcer(client, PARTS[:1], router)
    wait_for(lambda: router.stores >= 3 * 20, True)
    announcer.close()


@pytest.mark.parametrize(
    ("payload", "seconds"),
    [
        ({"lease_id": "a"}, 300),
        ({"ttl_s": 10**400}, 3600),
        ({"lease_id": "a", "ttl_s": 5}, 5),
        *(({"lease_id": "a", "ttl_s": ttl}, None) for ttl in (0, -1, True, "9", float("nan"), float("inf"))),
        *(({"lease_id": name}, None) for name in ("", "a" * 257, 7, ["a"])),
    ],
)
def test_a_users_hint_is_bounded_or_skipped(client, payload, seconds):
    action = SimpleNamespace(action_type="storage.retain", action_version="1.2", payload=payload)
    wish = Hints(client).take(SimpleNamespace(protocol_version="0.1", actions=[action]), "\ud800", "")
    left = wish and max(wish.deadlines.values()) - time.monotonic()
    assert left == (seconds and pytest.approx(seconds, abs=2))


def test_sglangs_flags_survive_a_shell():
    def printed(*options):
        script = 'flags=$("$@") && printf "%s\\n" $flags'
        command = ["bash", "-c", script, "-", sys.executable, "-m", "statecache.sglang", *options]
        return subprocess.run(command, capture_output=True, text=True)

    *flags, config = printed(
        "address=/a b/*", "weights=7", 'storage={"kv_storage": "f16"}', "events=true"
    ).stdout.split()
    assert flags[-1] == "--hicache-storage-backend-extra-config"
    given = {"address": "/a b/*", "weights": "7", "storage": {"kv_storage": "f16"}, "events": True}
    assert json.loads(config).items() >= given.items()
    for option, message in [
        ("adress=x", "expected address"),
        ("events", "no value"),
        ("events=yes", "isn't JSON"),
    ]:
        refused = printed(option)
        assert (refused.returncode, message in refused.stderr) == (2, True)
