"""Longrope and dynamic rope, whose frequencies depend on a length."""

import logging

import pytest
from engine_support import text
from local import Local, Offloading
from models import write_model

from statecache.vllm._releases import RELEASE

PROMPT = text(100, 0)
TRAINED = 256
FACTORS = {"short_factor": [1.0] * 16, "long_factor": [8.0] * 16}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": TRAINED} | FACTORS
SMALL = {"num_hidden_layers": 1}
PHI = SMALL | {"rope_parameters": LONGROPE, "original_max_position_embeddings": TRAINED}
ROUTES = pytest.mark.parametrize("start", [Local.connected, Offloading], ids=["connector", "tier"])


def reply_of(start, daemon, model, **settings):
    with start(daemon, model, **settings) as engine:
        return engine.fresh(PROMPT), engine.core.vllm_config.model_config.max_model_len


@ROUTES
def test_engines_with_the_same_longrope_factors_share_state(daemon, tmp_path, start):
    """In 0.32 Phi-3 has vLLM's own rope, and in 0.36 that of Transformers."""
    model = write_model(tmp_path, "phi3", PHI)
    short, long = (reply_of(start, daemon, model, max_model_len=each)[0] for each in (TRAINED, TRAINED + 1))
    assert (short.cached, long.cached) == (0, 0)
    assert short.logprobs != pytest.approx(long.logprobs, abs=0.01)
    for max_model_len, right in ((128, short), (1024, long)):
        reply, _ = reply_of(start, daemon, model, max_model_len=max_model_len)
        assert reply.cached == 96
        reply.assert_like(right)


def test_a_length_that_was_lowered_to_fit_the_memory_keeps_the_long_factors(daemon, tmp_path):
    model = write_model(tmp_path, "qwen3", SMALL | {"rope_parameters": LONGROPE})
    fitted, length = reply_of(Local.connected, daemon, model, max_model_len=-1, num_gpu_blocks_override=8)
    assert length <= TRAINED
    short, _ = reply_of(Local.connected, daemon, model, max_model_len=length)
    assert (fitted.cached, short.cached) == (0, 0)
    assert fitted.logprobs != pytest.approx(short.logprobs, abs=0.01)


# These two are written once: after vLLM has run a model of Transformers, its class needs an engine.
@pytest.fixture(scope="module")
def hunyuan(tmp_path_factory):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 1000.0, "factor": 1.0}
    settings = SMALL | {"rope_parameters": rope}
    return write_model(tmp_path_factory.mktemp("model"), "hunyuan_v1_dense", settings)


@pytest.fixture(scope="module")
def dynamic_qwen(tmp_path_factory):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    settings = SMALL | {"rope_parameters": rope, "max_position_embeddings": TRAINED}
    return write_model(tmp_path_factory.mktemp("model"), "qwen3", settings)


@ROUTES
def test_hunyuans_dynamic_rope_hits(daemon, hunyuan, start):
    with start(daemon, hunyuan) as engine:
        engine.fresh(PROMPT)
        engine.assert_hit(PROMPT + text(500, 1), 96)


@ROUTES
def test_dynamic_rope_hits_unless_it_is_scaled_for_each_batch(daemon, dynamic_qwen, caplog, start):
    longer = PROMPT + text(500, 1)
    with start(daemon, dynamic_qwen) as engine:
        engine.fresh(PROMPT)
        engine.assert_hit(longer[: TRAINED - 10], 96)
    logging.getLogger("statecache").addHandler(caplog.handler)
    try:
        with start(daemon, dynamic_qwen, model_impl="transformers") as engine:
            assert [engine.fresh(each).cached for each in (longer, PROMPT)] == [0, 0]
    finally:
        logging.getLogger("statecache").removeHandler(caplog.handler)
    assert f"pass --max-model-len {TRAINED}" in caplog.text


@pytest.mark.skipif(RELEASE >= (0, 33), reason="later releases may fix the factors when they build the model")
def test_longrope_that_is_picked_for_each_batch_hits_only_below_its_threshold(daemon, tmp_path):
    model = write_model(tmp_path, "phi3", PHI)
    for max_model_len, cached in ((TRAINED + 1, 0), (TRAINED, 96)):
        with Local.connected(daemon, model, model_impl="transformers", max_model_len=max_model_len) as engine:
            engine.fresh(PROMPT)
            engine.assert_hit(PROMPT, cached)
