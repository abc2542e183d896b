"""Sliding windows, recurrent state and ranks, on small random models."""

import itertools

import pytest
from engine import text
from models import RECURRENT, WINDOW, write_model


def assert_hit(engine, prompt, cached, tolerance=2e-3):
    reply = engine.fresh(prompt, max_tokens=3)
    assert reply.cached == cached
    reply.assert_like(engine.uncached(prompt, max_tokens=3), tolerance)


def test_sliding_windows_on_two_ranks(start, daemon, tmp_path):
    model = write_model(tmp_path, "gemma3_text", WINDOW)
    flags = [
        "--skip-tokenizer-init",
        "--return-tokens-as-token-ids",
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


def test_recurrent_state(start, daemon, tmp_path):
    model = write_model(tmp_path, "qwen3_next", RECURRENT)
    flags = [
        "--skip-tokenizer-init",
        "--return-tokens-as-token-ids",
        "--dtype",
        "bfloat16",
        "--enable-prefix-caching",
    ]
    with start(
        model, *flags, "--mamba-cache-mode", "align", "--block-size", "128", namespace="hybrid"
    ) as engine:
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
    assert "statecache doesn't support --mamba-cache-mode none" in engine.log.read_text()
