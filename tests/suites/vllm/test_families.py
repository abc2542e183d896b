"""Sliding windows, recurrent state and ranks, on small random models."""

import itertools

import pytest
import torch
from engine import text
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

SIZE = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 4, "initializer_range": 0.1}
SIZE |= {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZE |= {"max_position_embeddings": 2048, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOW = {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"] * 2}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"] * 2, "num_experts": 2}
RECURRENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
RECURRENT |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "head_dim": 128}


def write_model(directory, family, settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[family](**(SIZE | settings)))
    for name, parameter in model.named_parameters():
        # Random gates forget within a few tokens, and a wrong recurrent state would go unnoticed.
        if name.endswith("A_log"):
            parameter.data.fill_(-6)
    model.save_pretrained(directory)
    return directory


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
