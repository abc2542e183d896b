"""The connector under load: chunked prefill, preemption, aborts, failed loads and a slow store."""

import logging
import random
import threading
import time

import pytest
from engine import connector_config
from engine_support import Reported, text, wait_until
from local import SCHEDULERS, Local
from models import write_model
from relay import Relay

from statecache.vllm import _transfers, _worker

# Room for 40 pages, so that a few requests at once preempt each other.
SMALL = {"num_gpu_blocks_override": 41, "max_num_batched_tokens": 200}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "llama", {"num_hidden_layers": 2})


class TestOneEngine:
    @pytest.fixture(scope="class", params=SCHEDULERS)
    @classmethod
    def engine(cls, request, daemon, model):
        daemon.admin.clear(all=True)
        with Local.connected(daemon, model, scheduler=request.param, **SMALL) as started:
            yield started

    def test_chunks_of_a_prompt_and_its_reply_are_restored(self, engine):
        document = text(500, 0)
        turn = document + engine.fresh(document, max_tokens=30).tokens + text(9, 1)
        before = engine.metric("statecache_restored_tokens")
        engine.assert_hit(turn, 512)
        engine.assert_hit(document[:330] + text(50, 2), 320)
        assert engine.metric("statecache_restored_tokens") == before + 512 + 320
        assert engine.metric("statecache_load_seconds") > 0

    def test_the_report_has_vllms_own_counts(self, engine, daemon):
        engine.assert_reports_its_own_counts(daemon)

    def test_a_requests_options_and_a_cleared_salt(self, engine, daemon, caplog):
        engine.assert_follows_options(daemon, caplog)

    def test_a_failed_load_restores_nothing(self, engine, daemon):
        prompt, before = text(150, 3), set(daemon.directory.glob("blocks/*/*"))
        engine.fresh(prompt, max_tokens=1)
        for path in set(daemon.directory.glob("blocks/*/*")) - before:
            path.write_bytes(b"rot")
        reported = Reported(daemon)
        assert engine.fresh(prompt, max_tokens=1).cached == 0
        totals = reported.after(1)
        assert totals["restored_tokens"] == totals["engine_cached_tokens"] == 0
        assert totals["not_restored"] + totals["damaged"] == 128

    def test_preemption_aborts_and_failed_loads_change_no_reply_and_leak_nothing(self, engine, daemon):
        numbers = random.Random(1)
        documents = [text(300, seed) for seed in (10, 11, 12)]
        prompts = [
            each[: numbers.randrange(250, 300)] + text(18, seed) for seed, each in enumerate(documents * 2)
        ]
        expected = [engine.uncached(prompt, max_tokens=40) for prompt in prompts]
        daemon.admin.clear(all=True)
        before = set(daemon.directory.glob("blocks/*/*"))
        for document in documents:
            engine.fresh(document)
        first_block = min(set(daemon.directory.glob("blocks/*/*")) - before, key=lambda path: path.name)
        first_block.write_bytes(b"rot")
        damaged = daemon.admin.stats()["damaged_files"]

        ids = [engine.add(prompt, max_tokens=40) for prompt in prompts]
        doomed = []

        def come_and_go():
            if doomed and numbers.random() < 0.5:
                engine.engine.abort_request([doomed.pop()])
            elif numbers.random() < 0.2 and engine.engine.get_num_unfinished_requests() > len(doomed):
                doomed.append(engine.add(numbers.choice(documents), max_tokens=20))

        replies = engine.run(come_and_go)
        for request_id, alone in zip(ids, expected, strict=True):
            replies[request_id].assert_like(alone)
        assert engine.metric("num_preemptions") > 0
        assert daemon.admin.stats()["damaged_files"] == damaged + 1
        engine.forget()
        wait_until(lambda: daemon.admin.stats()["leases"] == 0, 10)
        # What was saved in that crowd is right too.
        for prompt, alone in zip(prompts, expected, strict=True):
            reply = engine.fresh(prompt + alone.tokens[:37])
            assert reply.cached > 0
            assert reply.logprobs == pytest.approx(alone.logprobs[37:], abs=2e-3)

    def test_one_line_when_the_daemon_goes_and_one_when_it_returns(self, engine, daemon, caplog):
        logging.getLogger("statecache").addHandler(caplog.handler)
        try:
            daemon.stop()
            try:
                for seed in (20, 21):
                    engine.fresh(text(100, seed))
                assert engine.metric("statecache_daemon_up") == 0
                assert engine.metric("statecache_saves_failed") >= 2
            finally:
                daemon.start()
            for seed in (22, 23):
                engine.fresh(text(100, seed))
        finally:
            logging.getLogger("statecache").removeHandler(caplog.handler)
        assert engine.metric("statecache_daemon_up") == 1
        gone, back = (record.getMessage() for record in caplog.records if record.name == "statecache")
        assert "generating without the cache" in gone
        assert "answers again" in back

    def test_a_request_that_has_loaded_and_waits_lets_a_sleep_through(self, engine):
        prompt = text(200, 24)
        right = engine.fresh(prompt)
        request_id = engine.add(prompt)
        wait_until(lambda: engine.engine.step() or engine.core.scheduler.finished_recving_kv_req_ids)
        engine.llm.sleep(1, mode="keep")
        engine.llm.wake_up()
        engine.run()[request_id].assert_like(right)

    @pytest.mark.parametrize("is_aborted", [False, True])
    def test_a_load_that_still_runs_lets_a_reset_through(self, engine, monkeypatch, is_aborted):
        prompt = text(200, 25)
        right = engine.fresh(prompt)
        load, has_begun = _worker.Worker._load, threading.Event()

        def load_late(*arguments):
            has_begun.set()
            time.sleep(0.5)
            return load(*arguments)

        monkeypatch.setattr(_worker.Worker, "_load", load_late)
        request_id = engine.add(prompt)
        wait_until(lambda: engine.engine.step() or has_begun.is_set())
        if is_aborted:
            engine.engine.abort_request([request_id])
        assert engine.llm.reset_prefix_cache()
        other_id = engine.add(text(200, 26))  # it takes the pages that the load wrote to
        replies = engine.run()
        replies[other_id].assert_like(engine.uncached(text(200, 26)))
        if not is_aborted:
            replies[request_id].assert_like(right)
        wait_until(lambda: engine.engine.step() or not engine.core.scheduler.requests)

    def test_weights_written_in_the_users_process_are_noticed_without_a_reset(self, engine):
        prompt = text(100, 30)
        engine.fresh(prompt)
        engine.assert_hit(prompt, 96)
        weight = engine.core.model_executor.driver_worker.get_model().model.norm.weight.data
        weight *= 2
        assert engine.ask(prompt).cached == 0
        weight /= 2
        engine.assert_hit(prompt, 96)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_slow_store_costs_saves_and_no_step(daemon, model, tmp_path, scheduler):
    prompts = [text(250 + 9 * seed, 40 + seed) for seed in range(12)]

    def run(engine):
        engine.fresh(text(40, 39), max_tokens=1)
        engine.steps.clear()
        ids = [engine.add(prompt, max_tokens=5) for prompt in prompts]
        time.sleep(1)  # for the lookups
        replies = engine.run()
        return engine.steps, [replies[request_id] for request_id in ids]

    with Local(model, None, scheduler, **SMALL) as alone:
        steps, expected = run(alone)
    daemon.admin.clear(all=True)
    with (
        Relay(daemon.address, tmp_path / "relay", rate=100_000) as relay,
        Local(model, connector_config(relay), scheduler, **SMALL) as engine,
    ):
        assert run(engine)[0] == steps
        assert engine.metric("statecache_saves_dropped") > 0
        relay.rate = 1e9
        engine.forget()
    # Pages were reused under running saves, and none of those may have been committed.
    with Local.connected(daemon, model, scheduler=scheduler, **SMALL) as engine:
        replies = [engine.fresh(prompt, max_tokens=5) for prompt in prompts]
    for reply, right in zip(replies, expected, strict=True):
        reply.assert_like(right)
    assert 0 < sum(reply.cached for reply in replies) < sum(len(prompt) // 32 * 32 for prompt in prompts)


def test_staging_as_on_a_gpu(daemon, model, monkeypatch):
    monkeypatch.setattr(
        _worker, "transfer_for", lambda device: _transfers.OnDevice(device, buffer_bytes=50_000)
    )
    with Local.connected(daemon, model) as engine:
        engine.fresh(text(400, 55))
        engine.assert_hit(text(400, 55) + text(9, 56), 384)


def test_beside_another_connector(daemon, model):
    """The other one stands for a prefill node: it fills a whole prompt's pages, here with a constant."""
    other = {"kv_connector": "PrefillNode", "kv_connector_module_path": "peers", "kv_role": "kv_both"}
    connectors = [other, connector_config(daemon, namespace="multi")]
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    with Local(model, transfer | {"kv_connector_extra_config": {"connectors": connectors}}) as engine:
        prompt = text(200, 60)
        right = engine.fresh(prompt)
        engine.assert_hit(prompt, 192)
        assert engine.metric("statecache_restored_tokens") == 192

        for path in daemon.directory.glob("blocks/*/*"):
            path.write_bytes(b"rot")
        engine.fresh(prompt).assert_like(right)

        blocks = daemon.admin.stats()["blocks"]
        assert engine.fresh(text(200, 61), cache_salt="from the other node", max_tokens=40).cached >= 192
        assert daemon.admin.stats()["blocks"] == blocks
