"""SmolLM2. One engine computes a document and ends; the tests run in another, after a kill of the daemon."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from engine import PAGE, REAL
from engine_support import stalled, text, wait_until
from models import write_adapter

DOCUMENT = text(600, 0)


def kill(daemon):
    os.kill(daemon.pid, signal.SIGKILL)
    daemon.stop()


@pytest.fixture(scope="module")
def first_reply(start, daemon):
    with start(REAL) as first:
        reply = first.fresh(DOCUMENT)
    kill(daemon)
    daemon.start()
    return reply


@pytest.fixture(scope="module")
def engine(start, first_reply):
    # Room for 44 pages, so that a few requests at once preempt each other.
    with start(REAL, "--max-model-len", "1024", "--num-gpu-blocks-override", "45") as second:
        yield second


def leases(daemon):
    return daemon.admin.stats()["leases"]


def test_a_second_engine_reuses_the_prefix(engine, first_reply):
    reply = engine.fresh(DOCUMENT)
    assert (first_reply.cached, reply.cached) == (0, 600 // PAGE * PAGE)
    reply.assert_like(first_reply)


def test_prompts_that_part_within_a_page_share_none_of_it(engine):
    prompt = DOCUMENT[:330] + text(100, 1)
    expected = engine.uncached(prompt)
    for cached in (320, 416):
        reply = engine.fresh(prompt)
        assert reply.cached == cached
        reply.assert_like(expected)


def test_the_store_goes_on_where_vllms_own_cache_ends(engine, first_reply):
    engine.forget()
    engine.ask([*DOCUMENT[:100], 7])
    reply = engine.ask(DOCUMENT)
    assert reply.cached == 576
    reply.assert_like(first_reply)


def test_the_next_turn_reuses_the_reply(engine):
    prompt = text(50, 2)
    turn = prompt + engine.fresh(prompt, max_tokens=60).tokens + text(10, 3)
    reply = engine.fresh(turn)
    assert reply.cached == 96
    reply.assert_like(engine.uncached(turn))


def test_another_salt_misses(engine):
    assert [engine.fresh(DOCUMENT[:100], cache_salt=salt).cached for salt in "aba"] == [0, 0, 96]


def test_prompt_logprobs_are_computed(engine, daemon):
    assert engine.fresh(DOCUMENT[:100], prompt_logprobs=1).cached == 0


def test_a_damaged_block_is_recomputed_and_stored_again(engine, daemon):
    prompt = text(600, 4)
    before = set(daemon.directory.glob("blocks/*/*"))
    expected = engine.fresh(prompt)
    damaged = daemon.admin.stats()["damaged_files"]
    with sorted(set(daemon.directory.glob("blocks/*/*")) - before, key=lambda path: path.name)[1].open(
        "r+b"
    ) as file:
        file.seek(100_000)
        file.write(b"rot")
    engine.fresh(prompt).assert_like(expected)
    assert daemon.admin.stats()["damaged_files"] == damaged + 1
    healed = engine.fresh(prompt)
    assert healed.cached == 576
    healed.assert_like(expected)


def test_a_killed_daemon_costs_hits_only(engine, daemon, first_reply):
    kill(daemon)
    reply = engine.fresh(DOCUMENT)
    daemon.start()
    assert reply.cached == 0
    reply.assert_like(first_reply)
    assert engine.fresh(DOCUMENT).cached == 576


def test_preempted_and_aborted_requests_leave_no_lease_and_no_page(engine, daemon):
    prompts = [text(310, seed) for seed in range(10, 14)]
    expected = [engine.fresh(prompt, max_tokens=60) for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda prompt: engine.ask(prompt, max_tokens=60), prompts))
    for reply, alone in zip(replies, expected, strict=True):
        reply.assert_like(alone, 1e-2)
    (line,) = (
        each
        for each in engine.http.get("/metrics").text.splitlines()
        if each.startswith("vllm:num_preemptions_total")
    )
    assert float(line.split()[-1]) > 0

    def abandon(prompt):
        with contextlib.suppress(httpx.TimeoutException):
            body = {"model": "model", "prompt": prompt, "max_tokens": 400, "ignore_eos": True}
            engine.http.post("/v1/completions", json=body, timeout=1)

    engine.forget()
    hits = daemon.admin.stats()["hits"]
    for _ in range(10):  # on a busy machine, a request can be abandoned before its lookup
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(abandon, [DOCUMENT, *prompts, text(600, 4)]))
        engine.forget()
        if daemon.admin.stats()["hits"] >= hits + 6:
            break
    assert daemon.admin.stats()["hits"] >= hits + 6
    wait_until(lambda: leases(daemon) == 0, 10)


def test_a_stalled_daemon_costs_hits_only(engine, daemon, first_reply):
    engine.forget()
    with stalled(daemon):
        reply = engine.ask(DOCUMENT)
    assert reply.cached == 0
    reply.assert_like(first_reply)
    wait_until(lambda: engine.fresh(DOCUMENT).cached == 576, 60)


def test_a_reset_of_the_connector_forgets_the_store(engine):
    engine.forget()
    assert engine.http.post("/reset_prefix_cache", params={"reset_external": True}).json()["success"]
    assert [engine.fresh(DOCUMENT[:100]).cached for _ in range(2)] == [0, 96]


def test_adapters_are_told_apart_by_content_and_rows_are_quantized(start, daemon, tmp_path):
    adapters = [
        f"{name}={write_adapter(tmp_path / name, seed)}" for name, seed in (("a", 1), ("b", 2), ("c", 1))
    ]
    storage = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    flags = ["--dtype", "bfloat16", "--enable-lora", "--lora-modules", *adapters]
    with start(REAL, *flags, storage=storage, namespace="lora") as engine:
        replies = [
            engine.fresh(DOCUMENT[:200], model=name, max_tokens=1) for name in ("model", "a", "b", "c")
        ]
        assert [reply.cached for reply in replies] == [0, 0, 0, 192]
        replies[3].assert_like(replies[1], 0.2)
        write_adapter(tmp_path / "a", 2)
        assert engine.fresh(DOCUMENT[:200], model="a").cached == 0
    (stored,) = daemon.admin.manifests(namespace="lora")["manifests"]
    assert stored["stored_bytes"] == stored["raw_bytes"] * 34 // 64
