"""The tier, behind vLLM's own offloading connector and tiering manager."""

import contextlib

import pytest
from engine_support import stalled, text
from local import Offloading
from models import WINDOW, repoint, write_adapter, write_model
from vllm.lora.request import LoRARequest

PROMPT = text(300, 0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    for seed in (1, 2):
        write_model(directory / f"model-{seed}", "llama", {"num_hidden_layers": 2}, seed)
        write_adapter(directory / f"adapter-{seed}", seed, 128, 64)
    (directory / "model").symlink_to("model-1")
    return directory


def swap_two_embeddings(model):
    """A sum over neighbouring words would miss it."""
    embeddings = model.model.embed_tokens.weight.data
    embeddings[[0, 1]] = embeddings[[1, 0]]


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, daemon, files):
        with Offloading(daemon, files / "model") as first:
            reply = first.fresh(PROMPT)
        daemon.stop()
        daemon.start()
        with Offloading(daemon, files / "model-1") as second:
            yield second, reply

    def test_a_second_engine_restores_after_a_restart(self, started):
        engine, first = started
        reply = engine.fresh(PROMPT)
        assert (first.cached, reply.cached) == (0, 288)
        reply.assert_like(first)
        engine.assert_hit(PROMPT[:200] + text(50, 1), 192)
        assert engine.fresh(PROMPT, cache_salt="another").cached == 0

    def test_the_report_has_vllms_own_counts(self, started, daemon):
        started[0].assert_reports_its_own_counts(daemon)

    def test_a_requests_options_and_a_cleared_salt(self, started, daemon, caplog):
        started[0].assert_follows_options(daemon, caplog)

    def test_a_damaged_chunk_ends_the_hit(self, started, daemon):
        engine, _ = started
        daemon.admin.set("extent_size", 0)  # a file for each chunk
        prompt, before = text(200, 2), set(daemon.directory.glob("blocks/*/*"))
        right = engine.fresh(prompt)
        chunks = sorted(set(daemon.directory.glob("blocks/*/*")) - before, key=lambda path: path.name)
        assert len(chunks) == 6
        chunks[3].write_bytes(b"rot")
        for cached in (96, 192):
            reply = engine.fresh(prompt)
            assert reply.cached == cached
            reply.assert_like(right)

    def test_changed_weights_and_nan_store_nothing(self, started, daemon):
        engine, _ = started
        blocks = daemon.admin.stats()["blocks"]
        engine.llm.apply_model(swap_two_embeddings)
        assert engine.fresh(PROMPT).cached == 0
        engine.fresh(text(100, 3))
        engine.llm.apply_model(swap_two_embeddings)
        assert engine.fresh(PROMPT).cached == 288

        attention = engine.core.model_executor.driver_worker.get_model().model.layers[0].self_attn.attn.impl
        scale, attention.scale = attention.scale, float("nan")
        with contextlib.suppress(KeyError):  # of the logprobs
            engine.ask(text(100, 4), max_tokens=1)
        engine.forget()
        attention.scale = scale
        assert daemon.admin.stats()["blocks"] == blocks

    def test_a_stalled_daemon_costs_hits_only(self, started, daemon):
        engine, first = started
        with stalled(daemon):
            reply = engine.fresh(PROMPT)
        assert reply.cached == 0
        reply.assert_like(first)


def test_other_weights_and_adapters_under_the_same_names_miss(daemon, files):
    """vLLM's own keys hold only the names."""
    repoint(files / "model", "model-2")
    (files / "adapter").symlink_to("adapter-1")
    replies, blocks = [], daemon.admin.stats()["blocks"]
    for seed in (1, 2, 1):
        repoint(files / "adapter", f"adapter-{seed}")
        with Offloading(daemon, files / "model", enable_lora=True, dtype="bfloat16") as engine:
            user = {"lora": LoRARequest("live", 1, str(files / "adapter")), "cache_salt": "alice"}
            replies.append(engine.fresh(PROMPT, **user))
    assert [reply.cached for reply in replies] == [0, 0, 288]
    replies[2].assert_like(replies[0], 0.03)
    daemon.admin.clear(salt="alice")
    assert daemon.admin.stats()["blocks"] == blocks


def test_sliding_windows(daemon, tmp_path):
    with Offloading(daemon, write_model(tmp_path, "gemma3_text", WINDOW)) as engine:
        engine.fresh(PROMPT)
        engine.assert_hit(PROMPT + text(9, 5), 288)


def test_storage_is_refused(daemon, files):
    with pytest.raises(ValueError, match="only the connector takes storage"):
        Offloading(daemon, files / "model-1", {"storage": {"cache_type_k": "q8_0"}})
