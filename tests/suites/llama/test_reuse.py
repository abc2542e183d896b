"""What one replica computed serves another, and gives the same probabilities."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import llama_gguf
import models
import pytest
from support import (
    Q8_TOLERANCE,
    TOLERANCE,
    assert_nothing_lost,
    assert_right,
    check,
    complete,
    distance,
    reuse,
    store,
    tokens,
)

every_family = pytest.mark.parametrize("family", models.FAMILIES)
with_checkpoints = pytest.mark.parametrize("family", models.FAMILIES[1:])
DOCUMENT = tokens(0)
QUESTION = DOCUMENT + tokens(1, 20)


@every_family
def test_the_tolerance_notices_a_wrong_past(bare):
    """The prompts differ only in their first 40 tokens, which lie far outside any window."""
    right, wrong = (complete(bare, start + DOCUMENT) for start in (tokens(1, 40), tokens(2, 40)))
    assert distance(right, wrong) > 2 * max(TOLERANCE, Q8_TOLERANCE)


@every_family
def test_replica_b_reuses_what_replica_a_computed(start, bare, repeat_hit):
    a, b = start(), start()
    assert check(a, bare, DOCUMENT).restored == 0
    assert reuse(check(b, bare, QUESTION)) == (200, 200)
    assert reuse(check(start(), bare, QUESTION)) == (20 + repeat_hit,) * 2
    assert b.status()["restored_tokens"] == 200


@every_family
def test_state_outlives_the_servers_the_proxy_and_the_daemon(site, daemon, start, bare, repeat_hit):
    first = start()
    store(first, DOCUMENT)
    os.kill(first.pid_of(0), signal.SIGKILL)
    first.kill()
    daemon.kill()
    site.daemon()
    assert reuse(check(start(), bare, DOCUMENT)) == (repeat_hit,) * 2


@every_family
def test_the_reply_is_stored_too_but_for_its_last_token(start, bare):
    reply = store(start(), DOCUMENT, n_predict=50).json["tokens"]
    assert check(start(), bare, DOCUMENT + reply + tokens(1, 20)).restored == 249


@pytest.mark.parametrize("shared", [17, 33, 137])
def test_a_dense_model_hits_at_any_token(start, bare, shared):
    store(start(), DOCUMENT)
    assert reuse(check(start(), bare, DOCUMENT[:shared] + tokens(1, 20))) == (shared, shared)


@with_checkpoints
def test_a_checkpoint_is_made_where_prompts_part(start, bare):
    system = tokens(0, 150)
    restored = [check(start("-ub", 64), bare, system + tokens(seed, 400)).restored for seed in (1, 2, 3)]
    assert restored == [0, 0, 150]


@every_family
@pytest.mark.parametrize(
    ("writer", "reader"),
    [(("-np", 1), ("-np", 3)), (("-np", 3), ("-np", 1)), (("-np", 2), ("-np", 2, "--kv-unified"))],
    ids=["1 to 3", "3 to 1", "2 to unified"],
)
def test_servers_with_other_slots_share(start, bare, writer, reader, repeat_hit):
    store(start(*writer), DOCUMENT)
    assert reuse(check(start(*reader), bare, DOCUMENT)) == (repeat_hit,) * 2


@pytest.mark.parametrize("family", ["dense", "window", "hybrid", "mrope"])
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        (("-fa", "on"), TOLERANCE),
        (("-fa", "off"), TOLERANCE),
        (("-fa", "off", "-ctk", "f32", "-ctv", "f32"), TOLERANCE),
        (("-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"), Q8_TOLERANCE),
        (("-fa", "off", "-ctk", "q8_0"), Q8_TOLERANCE),
    ],
    ids=["V in rows", "V transposed", "f32", "q8_0", "q8_0 K and transposed V"],
)
def test_each_layout_of_the_engine_restores(start, start_bare, flags, tolerance, repeat_hit):
    store(start(*flags), DOCUMENT)
    assert reuse(check(start(*flags), start_bare(*flags), DOCUMENT, tolerance)) == (repeat_hit,) * 2


@pytest.mark.parametrize("family", ["window"])
def test_a_window_that_has_wrapped_restores(start, bare):
    """The window layers have 256 cells here."""
    prompt = tokens(0, 900)
    store(start("-ub", 64), prompt)
    assert reuse(check(start(), bare, prompt)) == (899, 899)


@pytest.mark.parametrize("flash", ["on", "off"])
def test_quantizing_on_write_saves_space(site, start, bare, flash):
    prompt, q8 = tokens(0, 2000), ("--cache-type-k", "q8_0", "--cache-type-v", "q8_0")
    exact, quantized = start("-fa", flash), start("-fa", flash, own=q8)
    sizes = [site.stored_bytes()]
    for proxy in (exact, quantized):
        assert store(proxy, prompt).restored == 0
        sizes.append(site.stored_bytes())
    assert sizes[2] - sizes[1] < 0.65 * (sizes[1] - sizes[0])
    assert reuse(check(start("-fa", flash, own=q8), bare, prompt, Q8_TOLERANCE)) == (1999, 1999)


@every_family
def test_the_slot_that_holds_the_prefix_is_preferred(start, bare):
    proxy = start("-np", 2, replicas=2)
    histories = [tokens(seed) for seed in range(4)]
    replicas = [store(proxy, history).headers["X-Statecache-Replica"] for history in histories]
    assert sorted(replicas) == ["0", "0", "1", "1"]
    for number in (2, 0, 3, 1):
        reply = check(proxy, bare, histories[number] + tokens(9, 20))
        assert (reply.restored, reply.headers["X-Statecache-Replica"]) == (0, replicas[number])
        assert reply.cache_n >= 200
    assert proxy.status()["restores"] == 0


@every_family
def test_a_longer_stored_prefix_beats_the_slot(start, bare, repeat_hit):
    proxy = start()
    store(proxy, DOCUMENT[:50])
    store(start(), DOCUMENT)
    assert reuse(check(proxy, bare, DOCUMENT)) == (repeat_hit,) * 2


@every_family
@pytest.mark.parametrize("flags", [("-np", 2, "--cache-ram", 0), ("-c", 2048)], ids=["daemon", "unified"])
def test_eight_conversations_on_few_slots_keep_their_own_state(
    start, bare, flags, repeat_hit, family, is_current
):
    proxy = start(*flags)

    def converse(number):
        history, turns = tokens(100, 40) + tokens(number, 80), []
        for turn in range(4):
            # Only the distant past tells the conversations apart.
            history = history + tokens(50 + turn, 60)
            turns.append((history, complete(proxy, history, n_predict=6)))
            history = history + turns[-1][1].json["tokens"]
        return turns

    with ThreadPoolExecutor(8) as pool:
        turns = [turn for conversation in pool.map(converse, range(8)) for turn in conversation]
    for history, reply in turns:
        assert_right(reply, bare, history)
    if family == "window" and "-c" in flags and not is_current:
        return  # there, other slots take cells of a window that the server needs to resume
    assert_nothing_lost(proxy)
    assert all(reply.cache_n >= len(history) - 61 for history, reply in turns if len(history) > 180)
    fresh = start()
    for history, _ in turns[3::4]:
        assert check(fresh, bare, history).restored >= len(history) - 200 + repeat_hit


def test_a_real_model_answers_from_another_replicas_state(start, start_bare):
    real = {"model": llama_gguf.smollm2()}
    facts = " ".join(f"Room {number} is empty." for number in range(12))
    body = {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 10}
    system = {"role": "system", "content": f"The password is 'walnut'. {facts}"}

    def ask(server, question):
        messages = [system, {"role": "user", "content": question}]
        return server.ok("/v1/chat/completions", body | {"messages": messages})

    def first_probabilities(reply):
        tops = reply.json["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return {top["id"]: math.exp(top["logprob"]) for top in tops}

    a = start(**real)
    assert reuse(ask(a, "Hello!")) == (0, 0)
    assert_nothing_lost(a)
    a.stop()
    hit, uncached = (ask(server, "What is the password?") for server in (start(**real), start_bare(**real)))
    assert hit.restored == hit.cache_n > 80
    assert "walnut" in hit.json["choices"][0]["message"]["content"]
    ours, theirs = first_probabilities(hit), first_probabilities(uncached)
    assert max(abs(ours.get(token, 0) - theirs.get(token, 0)) for token in ours | theirs) < 0.01
