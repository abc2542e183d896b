"""What a client tells the daemon about its requests, and the terms on which it stores."""

import math
import time

import numpy as np
import pytest
from support import DENSE, frozen, invalid, rows, wait_for

import statecache as sc
from statecache._prefill_timer import PrefillTimer
from statecache._terms import Terms


def totals_after(daemon, requests):
    wait_for(lambda: daemon.admin.report()["totals"]["requests"] >= requests)
    return daemon.admin.report(since=3600)["totals"]


def block(key):
    return sc.KeyedBlock(key, 64, {"k": rows(64)})


def test_an_outcome_replaces_the_count_of_what_was_read(daemon):
    client = daemon.client()
    client.put(DENSE, range(300), {"k": rows(300)})
    with client.lookup(DENSE, range(400), request=7) as hit:
        hit.read({"k": np.empty_like(rows(300))})
    times = {"restore_seconds": 0.25, "prefill_tokens": 100, "prefill_seconds": 2}
    client.report(
        DENSE, sc.Outcome(request=7, prompt_tokens=400, engine_cached_tokens=30, restored_tokens=200, **times)
    )
    totals = totals_after(daemon, 1)
    names = ("requests", "prompt_tokens", "engine_cached_tokens", "restored_tokens", "restore_seconds")
    assert [totals[name] for name in names] == [1, 400, 30, 200, 0.25]
    assert (totals["saved_prefill_seconds"], totals["lost_tokens"]["not_restored"]) == (4, 70)


def test_reported_blocks_count_their_losses_once_and_no_reads(daemon):
    client = daemon.client()
    client.put_blocks(DENSE, [block("kept")])
    client.put_blocks(DENSE, [block("brief")], time_to_live=0.05)
    wait_for(lambda: client.probe_blocks(DENSE, ["kept", "brief"]) == [64, 0])
    client.probe_blocks(DENSE, ["kept", "brief"], counts_losses=True)
    client.get_blocks(DENSE, ["kept"], is_reported=True)[0].read({"k": np.empty_like(rows(64))})
    client.report(DENSE, sc.Outcome(prompt_tokens=320, restored_tokens=60))
    totals = totals_after(daemon, 1)
    assert (totals["requests"], totals["restored_tokens"], totals["lost_tokens"]["expired"]) == (1, 60, 64)


def test_a_report_waits_for_no_daemon(daemon):
    client = daemon.client(lookup_timeout=600, transfer_timeout=600)
    client.probe(DENSE, [1])
    with frozen(daemon):
        for _ in range(20_000):  # more than the socket holds
            client.report(DENSE, sc.Outcome(prompt_tokens=1))
    assert client.probe(DENSE, [1]).tokens == 0


def test_every_kind_of_put_takes_its_terms(daemon):
    client, tensors = daemon.client(), {"k": rows(64)}

    def put_each(salt, **terms):
        client.put(DENSE, sc.Prompt(range(64), salt), tensors, **terms)
        with client.begin_put(DENSE, sc.Prompt(range(1, 65), salt), **terms) as put:
            put.write(tensors)
            put.commit()
        client.put_blocks(DENSE, [block(salt + "1"), block(salt + "2")], **terms)

    def found(salt):
        prompts = [sc.Prompt(range(first, first + 64), salt) for first in (0, 1)]
        return [client.probe(DENSE, each).tokens for each in prompts] + client.probe_blocks(
            DENSE, [salt + "1", salt + "2"]
        )

    put_each("a", user_salt="alice")
    put_each("b", user_salt=b"bob", time_to_live=3600)
    put_each("c", time_to_live=0.05)
    queue = sc.CaptureQueue(client)
    with queue.open(DENSE, sc.CaptureRequestShape(1, 64, 1), time_to_live=0.05) as capture:
        capture.step(64, tensors)
        capture.commit(range(64))
    assert queue.drain()
    assert queue.stats().stored_puts == 1
    daemon.admin.clear(salt="alice")
    wait_for(lambda: found("c") == [0] * 4 and client.probe(DENSE, range(64)).tokens == 0)
    assert (found("a"), found("b")) == ([0] * 4, [64] * 4)


@pytest.mark.parametrize("seconds", [0, -1, True, "60", math.nan, math.inf, 10**400])
def test_a_bad_time_to_live_is_refused(client, seconds):
    with invalid("time_to_live is"):
        client.put(DENSE, [1], {"k": rows(1)}, time_to_live=seconds)
    with invalid("statecache.time_to_live is"):
        Terms.parse({"time_to_live": seconds})


def test_a_requests_options():
    assert Terms.parse(None) == Terms.parse({"time_to_live": None}) == Terms(True, None, b"")
    assert Terms.parse({"store": False, "time_to_live": 1.5}, "a\ud800") == Terms(
        False, 1.5, b"a\xed\xa0\x80"
    )
    for options, cause in (({"store": 0}, "true or false"), ({"ttl": 1}, "'ttl'"), (False, "an object")):
        with invalid(cause):
            Terms.parse(options)


def test_only_warm_steps_that_mostly_prefill_are_timed(monkeypatch):
    timer = PrefillTimer()
    # When each began and ended, its tokens, and those of replies. The last waited for the one before it.
    steps = [(0, 9, 500, 1), (10, 11, 100, 1), (20, 21, 31, 1), (30, 33, 100, 50), (31, 35, 200, 2)]
    for began, ended, tokens, decoded in steps:
        monkeypatch.setattr(time, "monotonic", lambda now=ended: now)
        timer.note_end(began, tokens, decoded)
    assert [timer.take(), timer.take()] == [(300, 3), (0, 0)]
