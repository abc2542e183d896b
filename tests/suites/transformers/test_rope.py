"""Rope scaling that follows the prompt's length. These models change their frequencies after 48 tokens."""

import threading

import pytest
import torch
from models import LONGROPE, PAD, assert_same, generate, make, text

from statecache.transformers import BypassWarning, _batch

TEXT = text(150, 1)
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
MODELS = {
    "phi3": lambda: make("phi3"),
    "phi3 with a window": lambda: make("phi3", sliding_window=20),
    "llama with longrope": lambda: make("llama", rope_parameters=LONGROPE),
    "dynamic": lambda: make("llama", rope_parameters=DYNAMIC, max_position_embeddings=49),
}
WITH_LONGROPE = [name for name in MODELS if name != "dynamic"]


@pytest.fixture
def pair(cached, reused):
    def made(name):
        model, reference = cached(MODELS[name]()), MODELS[name]()
        return model, lambda *prompts, **options: reused(model, *prompts, reference=reference, **options)

    return made


@pytest.mark.parametrize("name", MODELS)
def test_short_prompts_hit_up_to_the_limit(pair, name):
    _, run = pair(name)
    assert [run(TEXT[:length], max_new_tokens=1)[0] for length in (30, 47, 48)] == [0, 30, 47]


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_is_stored_up_to_the_limit_and_no_further(pair, daemon, name):
    model, run = pair(name)
    assert run(TEXT[:40], max_new_tokens=20) == [0]
    reply = generate(MODELS[name](), TEXT[:40], max_new_tokens=20).sequences[0].tolist()
    assert daemon.client().probe(model.statecache.manifest, reply).tokens == 48
    assert run(TEXT[:41]) == [40], "the frequencies that the long reply left behind are no other identity"


@pytest.mark.parametrize("name", WITH_LONGROPE)
def test_long_prompts_hit_apart_from_short_ones(pair, name):
    _, run = pair(name)
    counts = [run(TEXT[:length], max_new_tokens=1)[0] for length in (48, 49, 150, 48)]
    assert counts == [0, 0, 49, 0 if "window" in name else 47]


@pytest.mark.parametrize("name", WITH_LONGROPE)
def test_long_prompts_that_part_before_the_limit(pair, name):
    _, run = pair(name)
    counts = [run(TEXT[:30] + text(60, seed))[0] for seed in (2, 3, 4)]
    assert counts == ([0, 0, 0] if "window" in name else [0, 30, 30])
    run(*(text(30, 5) + text(60, seed) for seed in (2, 3)))


@pytest.mark.parametrize("name", WITH_LONGROPE)
@pytest.mark.parametrize(
    ("prompts", "options"), [([TEXT[:60], TEXT[:30]], {}), ([TEXT[:60]], {"prefill_chunk_size": 25})]
)
def test_a_call_on_both_sides_of_the_limit_bypasses(pair, name, prompts, options):
    _, run = pair(name)
    run(TEXT[:20]), run(TEXT[:55])
    with pytest.warns(BypassWarning, match="changes at 49 tokens"):
        run(*prompts, **options)


def test_dynamic_rope_bypasses_past_its_limit_and_hits_again_below(pair):
    _, run = pair("dynamic")
    assert run(TEXT[:30]) == [0]
    with pytest.warns(BypassWarning, match="past 48 tokens"):
        run(TEXT[:60])
    assert [run(TEXT[:length])[0] for length in (31, 32)] == [30, 31]


def test_hunyuan_s_scaling_is_fixed_and_so_has_no_limit(cached, reused):
    def hunyuan():
        settings = {"head_dim": 16, "max_position_embeddings": 48}
        return make("hunyuan_v1_dense", rope_parameters=DYNAMIC | {"alpha": 1000.0}, **settings)

    model = cached(hunyuan())
    assert [reused(model, TEXT[:length], reference=hunyuan())[0] for length in (30, 100)] == [0, 30]


@pytest.mark.parametrize("name", WITH_LONGROPE)
@torch.no_grad()
def test_a_forward_call_is_in_the_regime_of_its_last_token(pair, name):
    model, _ = pair(name)
    ids = torch.tensor([TEXT[:60]])
    expected = MODELS[name]()(ids, logits_to_keep=20).logits
    with pytest.warns(BypassWarning, match="changes at 49 tokens"):
        torch.testing.assert_close(model(ids, logits_to_keep=20).logits, expected)
    for restored in (0, 55):
        torch.testing.assert_close(
            model(ids, logits_to_keep=5).logits, expected[:, -5:], atol=5e-4, rtol=1e-4
        )
        assert model.statecache.last.restored_tokens == (restored,)
        assert model.statecache.drain()


def test_a_call_that_overlaps_one_in_another_regime_stores_nothing(pair, monkeypatch, caplog):
    model, run = pair("phi3")
    run(TEXT[:20], max_new_tokens=1)
    forward = _batch.forward

    def with_a_long_call_beside(*args, **kwargs):
        other = threading.Thread(target=model, args=(torch.full((1, 60), PAD + 5),))
        other.start()
        other.join()
        return forward(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(_batch, "forward", with_a_long_call_beside)
        assert_same(generate(model, TEXT[:30]), generate(MODELS["phi3"](), TEXT[:30]))
    assert "the model changed" in caplog.text
    assert run(TEXT[:31]) == [20]


@pytest.mark.filterwarnings("ignore::statecache.transformers.BypassWarning")
@pytest.mark.parametrize("name", ["phi3", "dynamic"])
def test_a_score_does_not_depend_on_the_other_continuations(pair, name):
    score, choices = pair(name)[0].statecache.score, [text(3, 2), text(12, 3), text(3, 4)]
    alone = [score(TEXT[:40], [choice])[0] for choice in choices]
    assert score(TEXT[:40], choices) == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize("kind", ["longrope", "su", "dynamic-yarn"])
def test_other_code_whose_rope_follows_the_length_is_bypassed(cached, kind):
    model = make("llama")
    model.__class__ = type("Own", (type(model),), {"__module__": __name__})
    model.config.rope_parameters["rope_type"] = kind
    with pytest.warns(BypassWarning, match=r"code of its own for \w+ rope scaling"):
        generate(cached(model, identity={"class": "own"}), text(20, 1))
