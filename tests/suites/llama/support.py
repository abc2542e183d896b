"""Prompts, requests, and the comparison with a server that reuses nothing."""

import random

import models

# The most that any next token's log-probability may differ from an uncached run's. Another split into batches
# moves them by up to 0.01. test_the_tolerance_notices_a_wrong_past shows what wrong state does.
TOLERANCE = 0.05
# With 8-bit state, whether the engine or the daemon rounded it.
Q8_TOLERANCE = 0.2

SMALL = ("-t", 1, "-c", 4096, "--no-warmup", "--fit", "off")
# Whatever leaves the slot can come back only from the daemon.
DAEMON_ALONE = ("-np", 1, "--cache-ram", 0)
NO_OWN_CACHE = ("--cache-ram", 0, "--ctx-checkpoints", 0)


def tokens(seed, count=200):
    """Letters, after a first token that no other seed under 128 has."""
    letters = random.Random(seed)
    return [128 + seed, *(letters.randrange(97, 123) for _ in range(count - 1))]


def text(seed, count=200):
    return bytes(tokens(seed, count + 1)[1:]).decode()


def request(prompt, **fields):
    greedy = {"temperature": 0, "n_predict": 1, "ignore_eos": True}
    return {"prompt": prompt, "n_probs": len(models.TOKENS), "return_tokens": True} | greedy | fields


def complete(server, prompt, key=None, **fields):
    return server.ok("/completion", request(prompt, **fields), key)


def chat(*turns, **fields):
    """The body for a system prompt, and then the user's and the assistant's turns."""
    roles = ["system", *["user", "assistant"] * len(turns)]
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 8} | fields


def message(content, **fields):
    """The body for /v1/messages."""
    return {"model": "tiny", "max_tokens": 1, "messages": [{"role": "user", "content": content}]} | fields


def store(proxy, prompt, **fields):
    """Completes the prompt, and waits until its state is in the daemon."""
    reply = complete(proxy, prompt, **fields)
    assert_nothing_lost(proxy)
    return reply


def assert_nothing_lost(proxy):
    status = proxy.settle()
    assert status["failed_saves"] == status["failed_puts"] == status["dropped_puts"] == 0, status


def _log_probabilities(reply):
    return {top["id"]: top["logprob"] for top in reply.json["completion_probabilities"][0]["top_logprobs"]}


def distance(reply, other):
    ours, theirs = _log_probabilities(reply), _log_probabilities(other)
    return max(abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys())


def assert_right(reply, bare, prompt, tolerance=TOLERANCE, **fields):
    assert distance(reply, complete(bare, prompt, cache_prompt=False, **fields)) < tolerance


def check(proxy, bare, prompt, tolerance=TOLERANCE, **fields):
    """Completes and stores the prompt, and compares the result with the bare server's."""
    reply = store(proxy, prompt, **fields)
    assert_right(reply, bare, prompt, tolerance)
    return reply


def reuse(reply):
    """The tokens that the proxy says it restored, and those that the server says it didn't compute."""
    return reply.restored, reply.cache_n
