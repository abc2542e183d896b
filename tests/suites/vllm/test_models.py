"""The kinds of cache and of speculative decoding that deployments use, on small random models."""

import pytest
import torch
from engine_support import text
from local import Local
from models import (
    CHUNKED,
    LATENT,
    LATENT_COMPILATION,
    RECURRENT,
    SINKS,
    add_mtp_layer,
    write_eagle_head,
    write_model,
)
from sparse_models import DEEPSEEK_V4, write_config
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.triton_utils import HAS_TRITON

from statecache.vllm._releases import RELEASE

DOCUMENT = text(420, 0)
BF16 = {"dtype": "bfloat16"}
HYBRID = BF16 | {"enable_prefix_caching": True, "block_size": 128}

needs_avx512 = pytest.mark.skipif(
    not torch.cpu._is_avx512_bf16_supported(), reason="vLLM's CPU kernel for this needs AVX-512"
)


@pytest.fixture
def delta_rule(monkeypatch):
    """0.36's kernel also leaves a checkpoint in mid-prefill. Two calls of the older one do the same."""
    if RELEASE < (0, 36):
        return

    def with_checkpoints(
        query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **more
    ):
        def run(tokens, bounds, slots):
            inputs = (each[:, tokens].contiguous() for each in (query, key, value, g, beta))
            return torch.ops._C.chunk_gated_delta_rule_cpu(
                *inputs, initial_state, True, bounds, False, True, slots
            )

        offsets, slots = more.get("checkpoint_offsets"), more.get("checkpoint_slots")
        for row, offset in enumerate(() if offsets is None else offsets.tolist()):
            if offset:
                initial_state[slots[row]] = initial_state[initial_state_indices[row]]
                start = int(cu_seqlens[row])
                run(
                    slice(start, start + offset),
                    cu_seqlens.new_tensor([0, offset]),
                    slots[row : row + 1].int(),
                )
        return run(slice(None), cu_seqlens, initial_state_indices)

    monkeypatch.setattr("vllm._cpu_ops.chunk_gated_delta_rule_cpu", with_checkpoints)


def assert_hits(engine, cached, tolerance):
    """On the next turn of a chat, and on a prompt that parts from it."""
    turn = DOCUMENT + engine.fresh(DOCUMENT, max_tokens=40).tokens + text(9, 1)
    engine.assert_hit(turn, cached[0], tolerance)
    engine.assert_hit(DOCUMENT[:288] + text(50, 2), cached[1], tolerance)


def test_chunked_local_attention(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE", "1")
    model = write_model(tmp_path, "llama4_text", CHUNKED)
    with Local.connected(daemon, model, max_num_batched_tokens=100) as engine:
        managers = engine.core.scheduler.kv_cache_manager.coordinator.single_type_managers
        assert "ChunkedLocalAttentionManager" in {type(each).__name__ for each in managers}
        assert_hits(engine, (448, 288), 2e-3)
        engine.assert_hit(DOCUMENT[:256] + text(50, 3), 256)


@needs_avx512
def test_sinks_and_sliding_windows(daemon, tmp_path):
    with Local.connected(daemon, write_model(tmp_path, "gpt_oss", SINKS), **BF16) as engine:
        assert_hits(engine, (448, 288), 0.05)


@needs_avx512
def test_an_fp8_cache(daemon, tmp_path):
    model = write_model(tmp_path, "llama", {})
    with Local.connected(daemon, model, {"namespace": "fp8"}, kv_cache_dtype="fp8", **BF16) as engine:
        assert_hits(engine, (448, 288), 0.05)
    stored = daemon.admin.manifests(namespace="fp8")["manifests"]
    assert {each["dtype"] for each in daemon.admin.manifests(stored[0]["id"])["manifest"]["tensors"]} == {
        "u8"
    }


def test_mla(daemon, tmp_path):
    model = write_model(tmp_path, "deepseek_v3", LATENT)
    with Local.connected(daemon, model, compilation_config=LATENT_COMPILATION) as engine:
        assert_hits(engine, (448, 288), 2e-3)


def randomize(_, model, __):
    """vLLM's own dummy weights are so small that attention would have no effect."""
    torch.manual_seed(0)
    for name, each in model.named_parameters():
        if "norm" in name:
            each.data.fill_(1)
        elif each.is_floating_point():
            each.data.normal_(std=each.shape[-1] ** -0.5)


@needs_avx512
@pytest.mark.skipif(not HAS_TRITON, reason="vLLM builds this model's metadata with Triton kernels")
def test_deepseek_v4_on_its_own_attention_kernels(daemon, tmp_path, monkeypatch):
    # The experts' kernel needs AMX, and zeroing new pages takes long under Triton's interpreter.
    monkeypatch.setattr("vllm.models.deepseek_v4.cpu.model.DeepseekV4MoE.forward", lambda _, x, *__: x)
    monkeypatch.setattr("vllm.v1.worker.utils.KVBlockZeroer.zero_block_ids", lambda *_: None)
    monkeypatch.setattr("vllm.model_executor.model_loader.DummyModelLoader.load_weights", randomize)
    model, prompt = write_config(tmp_path, DEEPSEEK_V4), text(262, 6)
    with Local.connected(daemon, model, {"weights": "random"}, load_format="dummy", **BF16) as engine:
        connector = get_kv_transfer_group()._worker
        (part,) = connector._parts

        def reply_from_empty_pages():
            for pool in (pool for pools in part.pools for pool in pools):
                pool.array.zero_()
            return engine.fresh(prompt)

        right, restored = reply_from_empty_pages(), reply_from_empty_pages()
        assert (right.cached, restored.cached) == (0, 256)
        restored.assert_like(right)
        # The window, the pooled history and the overlap of two rows each have an effect.
        load = connector._transfer.load
        for tokens in (64, 256, 4):
            monkeypatch.setattr(
                connector._transfer,
                "load",
                lambda hit, run, step, tokens=tokens: run[0].page_tokens == tokens or load(hit, run, step),
            )
            assert reply_from_empty_pages().logprobs != pytest.approx(right.logprobs, abs=2e-3)


@needs_avx512
@pytest.mark.usefixtures("delta_rule")
def test_recurrent_state(daemon, tmp_path):
    with Local.connected(daemon, write_model(tmp_path, "qwen3_next", RECURRENT), **HYBRID) as engine:
        engine.assert_hit(DOCUMENT, 0, 0.02)
        engine.assert_hit(DOCUMENT + text(20, 1), 384, 0.02)


def test_a_draft_model_gets_its_own_rows_back(daemon, tmp_path):
    """The draft is the model itself, so it is always right unless its rows are wrong."""
    model = write_model(tmp_path, "llama", {"num_hidden_layers": 2})
    drafts = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 3}
    with Local.connected(daemon, model, speculative_config=drafts) as engine:
        assert_hits(engine, (448, 288), 2e-3)
        engine.fresh(text(900, 4))  # overwrites the pages
        names = ("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
        before = [engine.metric(name) for name in names]
        assert engine.fresh(DOCUMENT, max_tokens=13).cached == 416
        drafted, accepted = (engine.metric(name) - count for name, count in zip(names, before, strict=True))
        assert drafted == accepted >= 9
        engine.llm.collective_rpc(
            lambda worker: worker.get_draft_model().model.norm.weight.data.mul_(2).shape
        )
        assert engine.fresh(DOCUMENT).cached == 0


def test_a_page_of_an_eagle_head_depends_on_the_token_after_it(daemon, tmp_path):
    model = write_model(tmp_path / "model", "llama", {"num_hidden_layers": 2})
    drafts = {
        "method": "eagle",
        "model": str(write_eagle_head(tmp_path / "head", model)),
        "num_speculative_tokens": 2,
    }
    with Local.connected(daemon, model, speculative_config=drafts) as engine:
        assert_hits(engine, (448, 256), 2e-3)
        engine.assert_hit(DOCUMENT[:289] + text(50, 3), 288)


@needs_avx512
@pytest.mark.skipif(not HAS_TRITON, reason="vLLM copies the state for MTP with a Triton kernel")
@pytest.mark.usefixtures("delta_rule")
def test_a_hybrid_model_with_mtp(daemon, tmp_path):
    model = add_mtp_layer(write_model(tmp_path, "qwen3_next", RECURRENT | {"num_nextn_predict_layers": 1}))
    drafts = {"method": "mtp", "num_speculative_tokens": 1}
    with Local.connected(daemon, model, speculative_config=drafts, **HYBRID) as engine:
        document = text(700, 5)
        engine.fresh(document)
        reply = engine.fresh(document + text(20, 1))
        assert reply.cached >= 512
        reply.assert_like(engine.uncached(document + text(20, 1)), 0.02)
