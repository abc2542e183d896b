"""What `statecache report` hears of each request, a request's own options, and `statecache warm`."""

import json

import models
import pytest
from llama_programs import eventually, program
from support import DAEMON_ALONE, chat, complete, message, request, store, text, tokens

PRIVATE = {"statecache": {"store": False}}


def cli(site, *arguments):
    done = site.run(program("statecache"), *arguments, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def totals_after(site, requests):
    eventually(lambda: cli(site, "report")["totals"]["requests"] >= requests, "the outcomes")
    totals = cli(site, "report")["totals"]
    assert totals["requests"] == requests
    return totals


def test_only_the_gain_over_the_slot_counts_as_restored(site, start):
    proxy = start(*DAEMON_ALONE)
    first, fork = tokens(0), tokens(0)[:120] + tokens(1, 80)
    # A miss, the slot's own prefix, 79 more than the slot has, all in the slot, and no reuse at all.
    replies = [store(proxy, prompt) for prompt in (first, fork, first, first)]
    replies.append(complete(proxy, first, cache_prompt=False))
    assert [(each.restored, each.cache_n) for each in replies] == [
        (0, 0),
        (0, 120),
        (199, 199),
        (0, 199),
        (0, 0),
    ]
    proxy.ok("/v1/chat/completions", chat("Be brief.", "Hello", stream=True))
    assert proxy.call("/completion", request(tokens(2, 5000))).status == 400
    totals, status = totals_after(site, 6), proxy.status()
    assert (totals["restored_tokens"], totals["engine_cached_tokens"]) == (79, 120 + 120 + 199)
    assert totals["prompt_tokens"] == status["reused_tokens"] + status["computed_tokens"]
    assert totals["untimed_tokens"] == 0


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_request_can_read_without_storing(site, start):
    proxy, known = start("-np", 1), tokens(0)
    complete(proxy, known[:100])
    # It takes over a slot that wasn't saved yet, and then loses it to another request.
    complete(proxy, known, **PRIVATE)
    store(proxy, tokens(1))
    assert complete(proxy, known, **PRIVATE).cache_n == 100
    puts = proxy.settle()["stored_puts"]
    proxy.ok("/v1/messages", message(text(2), extra_params=PRIVATE))
    proxy.ok("/v1/chat/completions", chat(text(3), "Hello", **PRIVATE))
    assert proxy.settle()["stored_puts"] == puts
    proxy.stop()
    assert complete(start(), known, **PRIVATE).restored == 100


def test_a_time_to_live_and_a_cleared_salt_end_only_their_own_state(site, start):
    proxy = start("--lora", models.write_lora(site.directory / "lora.gguf"), *DAEMON_ALONE)
    long_salt = "carol" * 300
    users = [{"cache_salt": salt} for salt in ("alice", long_salt, "bob")]
    users += [user | {"lora": [{"id": 0, "scale": 0.5}]} for user in users]
    for user in users:
        store(proxy, tokens(0), **user)
    store(proxy, tokens(0), statecache={"time_to_live": 0.05})
    eventually(lambda: cli(site, "stats")["expired_files"], "the expiry")
    for salt in ("alice", long_salt):
        cli(site, "clear", "--salt", salt)
    restored = [complete(proxy, tokens(0), **user).restored for user in [*users, {}]]
    assert restored == [0, 0, 199, 0, 0, 199, 0]
    assert totals_after(site, 14)["lost_tokens"]["expired"] == 199

    for options, cause in (
        ({"store": "no"}, "true or false"),
        ({"time_to_live": 0}, "above 0"),
        ({"time_to_live": "1h"}, "above 0"),
        ({"ttl": 5}, "ttl"),
        (False, "an object"),
    ):
        reply = proxy.call("/completion", request(tokens(1), statecache=options))
        assert reply.status == 400
        assert cause in reply.json["error"]["message"]


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_warm_stores_and_pins_system_prompts(site, start):
    proxy, prompts = start(), [text(0, 300), text(1, 300)]
    (site.directory / "prompts.txt").write_text("\n---\n".join(prompts))
    warmed = cli(site, "warm", "--url", proxy.url, site.directory / "prompts.txt", "--pin")
    assert warmed["done"] == 2
    assert len(cli(site, "list", "--pinned")["prefixes"]) == 2
    proxy.stop()
    proxy = start()
    for prompt, verdict in zip(prompts, warmed["prompts"], strict=True):
        assert (
            proxy.ok("/v1/chat/completions", chat(prompt, "Good morning")).restored >= verdict["tokens"] > 300
        )
