"""Plain forward calls and `score`, which must give what a model that isn't wrapped gives."""

import copy
import functools

import peft
import pytest
import torch
from models import FAMILIES, PAD, make, plain, text, watching
from transformers import DynamicCache

import statecache
from statecache.transformers import BypassWarning, wrap

CONTEXT = text(50, 1)
IDS = torch.tensor([CONTEXT + text(6, 2)])
CHOICES = [text(3, 2), text(1, 3), text(6, 4), text(3, 2)]
assert_close = functools.partial(torch.testing.assert_close, atol=5e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def restored(model, *args, reference=None, where=slice(None), **kwargs):
    actual = model(*args, **kwargs)
    expected = (reference or plain(model.config.model_type))(*args, **kwargs)
    assert actual.keys() == expected.keys()
    assert_close(actual.logits[where], expected.logits[where])
    assert model.statecache.drain()
    assert model.statecache.stats().failed_puts == 0
    return list(model.statecache.last.restored_tokens)


def scores_of(model, context, choices):
    def score(choice):
        logits = model(torch.tensor([context + choice])).logits[0, len(context) - 1 : -1]
        return float(logits.log_softmax(-1)[range(len(choice)), choice].sum())

    return [score(choice) for choice in choices]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_before_the_first_logit_are_restored(cached, family):
    model = cached(family)
    assert restored(model, IDS, logits_to_keep=7) == [0]
    assert model.statecache.last.prompt_tokens == (56,)
    with watching() as seen:
        assert restored(model, input_ids=torch.tensor([CONTEXT + text(3, 3)]), logits_to_keep=4) == [49]
    assert seen["fed"] == []
    assert restored(model, IDS, logits_to_keep=2) == [49]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_longer_hit_never_costs_a_logit(cached, reused, family):
    model = cached(family)
    reused(model, IDS[0].tolist())
    assert restored(model, IDS, logits_to_keep=30) == [26 if family == "llama" else 0]
    assert restored(model, IDS, logits_to_keep=30) == [26]


@pytest.mark.parametrize("family", ["llama", "jamba"])
@pytest.mark.parametrize(
    "keep",
    [
        torch.tensor([53, 49, 49]),
        torch.tensor([-1, -7]),
        torch.tensor([[49, 52], [55, 50]]),
        torch.arange(56) % 50 == 49,
        torch.stack([torch.arange(56) == 49, torch.arange(56) > 53]),
    ],
    ids=["columns", "negative", "by row", "mask", "mask by row"],
)
def test_logits_that_a_tensor_picks(cached, family, keep):
    model, ids = cached(family), torch.tensor([text(56, 1), text(56, 2)])
    assert [restored(model, ids, logits_to_keep=keep) for _ in range(2)] == [[0, 0], [49, 49]]


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_on_both_sides(cached, family):
    model = cached(family)
    ids = torch.tensor([[PAD] * 9 + text(31, 1), text(38, 2) + [PAD] * 2])
    mask = (ids != PAD).long()
    inputs = {"attention_mask": mask, "logits_to_keep": 5, "where": mask[:, -5:] == 1}
    if family != "mamba2":
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    assert [restored(model, ids, **inputs) for _ in range(2)] == [[0, 0], [26, 35]]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "deepseek_v4"])
def test_the_cache_that_is_returned_holds_every_token(cached, family):
    model, token = cached(family), torch.tensor([[5]])
    expected = plain(family)(token, cache=plain(family)(IDS).cache).logits
    for _ in range(2):
        assert_close(model(token, cache=model(IDS, logits_to_keep=3).cache).logits, expected)
        assert model.statecache.drain()


def test_the_form_of_the_output_is_the_callers(cached):
    model = cached("llama")
    assert [restored(model, IDS, logits_to_keep=3, use_cache=False) for _ in range(2)] == [[0], [53]]
    for use_cache in (True, False):
        options = {"logits_to_keep": 3, "return_dict": False, "use_cache": use_cache}
        assert list(map(type, model(IDS, **options))) == list(map(type, plain("llama")(IDS, **options)))
        assert model.statecache.last.restored_tokens == (53,)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("pass logits_to_keep", dict),
        ("pass logits_to_keep", lambda: {"logits_to_keep": 56}),
        ("pass logits_to_keep", lambda: {"labels": IDS}),
        ("pass logits_to_keep", lambda: {"logits_to_keep": torch.tensor([0, 55])}),
        ("own cache", lambda: {"logits_to_keep": 1, "cache": DynamicCache()}),
    ],
)
def test_an_ordinary_call_runs_untouched_and_last_says_so(cached, reused, daemon, cause, options):
    model = cached("llama")
    assert [reused(model, IDS[0].tolist())[0] for _ in range(2)] == [0, 55]
    assert torch.equal(model(IDS, **options()).logits, plain("llama")(IDS, **options()).logits)
    assert model.statecache.last.restored_tokens == ()
    assert cause in model.statecache.last.bypass
    assert daemon.admin.stats()["lookups"] == 2


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("output_hidden_states", {"output_hidden_states": True}),
        ("has is_causal", {"is_causal": False}),
        ("pass position_ids", {"attention_mask": torch.ones_like(IDS).triu(3)}),
        ("don't count", {"position_ids": torch.arange(56)[None] * 2}),
        ("left padding", {"attention_mask": (torch.arange(56) != 9)[None], "position_ids": None}),
        ("neither before", {"attention_mask": (torch.arange(56) != 54)[None]}),
        ("custom attention mask", {"attention_mask": torch.ones(1, 1, 56, 56, dtype=torch.bool)}),
    ],
)
def test_what_a_restore_would_change_bypasses(cached, cause, options):
    model = cached("llama")
    restored(model, IDS, logits_to_keep=3)
    with pytest.warns(BypassWarning, match=cause):
        assert restored(model, IDS, logits_to_keep=3, **options) == []


def test_outputs_for_every_token_that_the_config_asks_for_bypass(cached):
    with pytest.warns(BypassWarning, match="for every token"):
        outputs = cached(make("llama", output_hidden_states=True))(IDS, logits_to_keep=3)
    assert outputs.hidden_states[0].shape[1] == 56


def test_a_model_that_counts_positions_in_its_own_way(cached):
    reference = make("roberta", is_decoder=True)
    model = cached(copy.deepcopy(reference))
    with pytest.warns(BypassWarning, match="doesn't count positions from 0"):
        restored(model, IDS, logits_to_keep=3, reference=reference)
    options = {"logits_to_keep": 3, "position_ids": torch.arange(56)[None], "reference": reference}
    assert [restored(model, IDS, **options) for _ in range(2)] == [[0], [53]]


def test_a_few_tokens_are_not_worth_a_lookup(cached, daemon):
    model = cached("llama", always_restore=False)
    assert restored(model, IDS[:, :8], logits_to_keep=1, output_attentions=False) == []
    assert "quicker" in model.statecache.last.bypass
    assert daemon.admin.stats()["lookups"] == 0


def test_gradients_reach_the_whole_prompt(cached):
    model, reference = cached("llama"), make("llama")
    restored(model, IDS, logits_to_keep=3)
    with torch.enable_grad():
        reference(IDS, logits_to_keep=3).logits.sum().backward()
        with pytest.warns(BypassWarning, match="no_grad"):
            model(IDS, logits_to_keep=3).logits.sum().backward()
    assert torch.equal(model.model.embed_tokens.weight.grad, reference.model.embed_tokens.weight.grad)


def test_without_a_daemon(tmp_path):
    model = wrap(make("llama"), statecache.Client(str(tmp_path / "absent.sock")))
    assert [restored(model, IDS, logits_to_keep=3) for _ in range(2)] == [[0], [0]]


def test_salts_and_a_call_s_own_options(cached):
    model = cached("llama")
    model(IDS, logits_to_keep=3, statecache={"store": False})
    with model.statecache.salted("a"):
        assert [restored(model, IDS, logits_to_keep=3) for _ in range(2)] == [[0], [53]]
    assert restored(model, IDS, logits_to_keep=3) == [0]


def test_a_peft_model(cached):
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    reference = peft.get_peft_model(make("llama"), config).eval()
    model = cached(copy.deepcopy(reference))
    assert [restored(model, IDS, logits_to_keep=3, reference=reference) for _ in range(2)] == [[0], [53]]
    assert model.statecache.score(CONTEXT, CHOICES) == pytest.approx(
        scores_of(reference, CONTEXT, CHOICES), abs=1e-3
    )


def test_a_compiled_forward_is_one_graph(cached):
    model = cached("llama")
    compiled = torch.compile(model.forward, backend="eager", fullgraph=True)
    assert_close(compiled(IDS, logits_to_keep=3).logits, plain("llama")(IDS, logits_to_keep=3).logits)


def test_a_replica_for_data_parallel_runs_itself(cached):
    replica = cached("llama")._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_a_forward_that_is_patched_later_is_the_one_that_runs(cached, monkeypatch):
    model = cached("llama")
    monkeypatch.setattr(type(model), "forward", lambda self, ids: "patched")
    assert model(IDS) == "patched"


def test_unwrapping_gives_an_instance_s_own_forward_back(cached):
    model = make("llama")
    own = model.forward = functools.update_wrapper(functools.partial(model.forward), model.forward)
    cached(model).statecache.unwrap()
    assert model.forward is own
    assert "generate" not in vars(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_score_computes_its_context_once(cached, family):
    model, expected = cached(family), scores_of(plain(family), CONTEXT, CHOICES)
    for computed, hit in (([49], 0), ([], 49)):
        with watching() as seen:
            assert model.statecache.score(CONTEXT, CHOICES) == pytest.approx(expected, abs=2e-3)
        assert (seen["fed"], model.statecache.last.restored_tokens) == (computed, (hit,) * 4)
        assert model.statecache.drain()


def test_score_in_batches_and_at_its_edges(cached):
    model = cached("lfm2")
    expected = scores_of(plain("lfm2"), CONTEXT, CHOICES)
    with watching() as seen:
        assert model.statecache.score(torch.tensor(CONTEXT), CHOICES, batch_size=3) == pytest.approx(
            expected, abs=1e-3
        )
    assert seen["fed"] == [49]
    assert model.statecache.score([5], CHOICES) == pytest.approx(
        scores_of(plain("lfm2"), [5], CHOICES), abs=1e-3
    )
    assert model.statecache.score(CONTEXT, []) == []
    with pytest.raises(TypeError, match="context must be a flat list of token ids"):
        model.statecache.score("Question", CHOICES)
    with pytest.raises(ValueError, match=r"continuations\[1\] has no tokens"):
        model.statecache.score(CONTEXT, [[5], []])


def test_score_refuses_a_model_that_sees_later_tokens(cached):
    model = cached(make("gemma3_text", use_bidirectional_attention=True))
    with pytest.raises(ValueError, match="score needs a causal model"):
        model.statecache.score(CONTEXT, CHOICES)


def test_generate_resumes_from_a_scored_context(cached, reused):
    model = cached("qwen3_5_text")
    model.statecache.score(CONTEXT, CHOICES)
    assert model.statecache.drain()
    assert reused(model, CONTEXT) == [49]
