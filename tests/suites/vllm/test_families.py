"""Sliding windows, recurrent state and ranks, on small random models."""

import itertools
import json

import pytest
from engine_support import text
from local import Local
from models import LATENT, LATENT_COMPILATION, RECURRENT, WINDOW, write_model

TOKENS = ["--skip-tokenizer-init", "--return-tokens-as-token-ids"]


def assert_hit(engine, prompt, cached, tolerance=2e-3):
    reply = engine.fresh(prompt, max_tokens=3)
    assert reply.cached == cached
    reply.assert_like(engine.uncached(prompt, max_tokens=3), tolerance)


def test_sliding_windows_on_two_ranks(start, daemon, tmp_path):
    model = write_model(tmp_path, "gemma3_text", WINDOW)
    flags = [
        *TOKENS,
        "--max-num-batched-tokens",
        "200",
        "--max-num-seqs",
        "4",
    ]
    with start(model, *flags, "--tensor-parallel-size", "2", namespace="window") as engine:
        document = text(700, 0)
        turn = document + engine.fresh(document, max_tokens=150).tokens + text(9, 1)
        assert_hit(engine, document, 672)
        assert_hit(engine, turn, 832)
        assert_hit(engine, document[:300] + text(50, 2), 288)
        assert_hit(engine, document[:40] + text(50, 3), 32)

        ranks = daemon.admin.manifests(namespace="window")["manifests"]
        assert len(ranks) == 2
        assert all(rank["windows"] > 0 for rank in ranks)
        daemon.admin.clear(manifest=ranks[1]["id"])
        assert_hit(engine, document, 0)
        assert_hit(engine, document, 672)

        # In mid-reply the connector holds a window, and a pause needs every page back.
        body = {"model": "model", "prompt": text(260, 4), "max_tokens": 1500, "ignore_eos": True}
        with engine.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            events = filter(None, reply.iter_lines())
            assert len(list(itertools.islice(events, 40))) == 40
            paused = engine.http.post("/pause", params={"mode": "keep", "clear_cache": True})
            assert paused.is_success, paused.text
            assert engine.http.post("/resume").is_success
            assert len(list(itertools.islice(events, 40))) == 40


def test_engines_with_other_numbers_of_ranks_share_dense_state(start, daemon, tmp_path):
    """Four ranks have two copies of each of the two heads."""
    model = write_model(tmp_path, "llama", {})
    documents = {ranks: text(300, ranks) for ranks in (1, 4)}
    with Local.connected(daemon, model, {"namespace": "heads"}) as one:
        one.fresh(documents[1])
        with start(model, *TOKENS, "--tensor-parallel-size", "4", namespace="heads") as four:
            assert_hit(four, documents[1], 288)
            four.fresh(documents[4])
        one.assert_hit(documents[4], 288)
    assert len(daemon.admin.manifests(namespace="heads")["manifests"]) == 2


def test_mla_is_stored_once_for_two_ranks(start, daemon, tmp_path):
    model = write_model(tmp_path, "deepseek_v3", LATENT)
    flags = ["--compilation-config", json.dumps(LATENT_COMPILATION), "--tensor-parallel-size", "2"]
    with start(model, *TOKENS, *flags, namespace="latent") as engine:
        right = engine.fresh(text(300, 0))
        (stored,) = daemon.admin.manifests(namespace="latent")["manifests"]
        assert stored["raw_bytes"] == 304 * 2 * 576 * 4  # tokens, layers, values and bytes
        reply = engine.fresh(text(300, 0))
        assert reply.cached == 288
        reply.assert_like(right)


def test_two_pipeline_stages(start, daemon, tmp_path):
    model = write_model(tmp_path, "gemma3_text", WINDOW)
    flags = ["--pipeline-parallel-size", "2", "--worker-cls", "workers.Stage"]
    with start(model, *TOKENS, *flags, namespace="stages") as engine:
        document = text(400, 0)
        turn = document + engine.fresh(document, max_tokens=40).tokens + text(9, 1)
        assert_hit(engine, turn, 416)
        assert_hit(engine, document[:200] + text(50, 2), 192)
    assert len(daemon.admin.manifests(namespace="stages")["manifests"]) == 4


def test_recurrent_state(start, daemon, tmp_path):
    model = write_model(tmp_path, "qwen3_next", RECURRENT)
    flags = [
        *TOKENS,
        "--dtype",
        "bfloat16",
        "--enable-prefix-caching",
    ]
    with start(model, *flags, "--block-size", "128", namespace="hybrid") as engine:
        document = text(700, 0)
        assert_hit(engine, document, 0)
        assert_hit(engine, document + text(20, 1), 640, 0.02)
        # The first to fork finds rows and no state, and leaves state for the next.
        assert_hit(engine, document[:300] + text(200, 2), 0, 0.02)
        assert_hit(engine, document[:300] + text(200, 3), 256, 0.02)
    assert daemon.admin.manifests(namespace="hybrid")["manifests"][0]["checkpoints"] > 0


def test_a_refusal_names_its_cause(start, tmp_path):
    model = write_model(tmp_path, "qwen3_next", RECURRENT)
    engine = start(model, "--skip-tokenizer-init", "--dtype", "bfloat16", "--no-enable-prefix-caching")
    with pytest.raises(RuntimeError), engine:
        pass
    assert "statecache doesn't support a hybrid model without prefix caching" in engine.log.read_text()
