"""What hits, what misses, and what bypasses the cache."""

import copy
import warnings

import peft
import pytest
import torch
from models import DENSE, FAMILIES, assert_same, generate, make, plain, text
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
    FineGrainedFP8Config,
)

import statecache
from statecache.transformers import BypassWarning, _fingerprint

PROMPT = text(40, 1)


def restored(model):
    generate(model, PROMPT)
    assert model.statecache.drain()
    return model.statecache.last.restored_tokens[0]


def saved(model, path):
    model.save_pretrained(path)
    return AutoModelForCausalLM.from_pretrained(path)


def test_the_weights_count_and_their_path_does_not(cached, tmp_path):
    assert restored(cached(saved(make("llama"), tmp_path / "a"))) == 0
    assert restored(cached(saved(make("llama"), tmp_path / "b"))) == 39
    assert restored(cached(make("llama"))) == 39
    assert restored(cached(saved(make("llama", seed=1), tmp_path / "a"))) == 0


def test_a_fingerprint_is_remembered_but_not_for_weights_edited_since_loading(cached, tmp_path, monkeypatch):
    first = cached(saved(make("llama"), tmp_path / "a"))
    assert restored(first) == 0
    hashed = []
    sha256 = _fingerprint._sha256
    monkeypatch.setattr(
        _fingerprint, "_sha256", lambda tensor: hashed.append(tensor.nbytes) or sha256(tensor)
    )
    assert restored(first) == 39
    assert restored(cached(AutoModelForCausalLM.from_pretrained(tmp_path / "a"))) == 39
    assert sum(hashed) < sum(weight.nbytes for weight in first.parameters()) / 10

    edited = AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    edited.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1e-3
    assert restored(cached(edited)) == 0


def edit_one_value(model):
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[3, 5] += 1


def edit_one_value_through_data(model):
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1


def edit_and_refresh(model):
    edit_one_value_through_data(model)
    model.statecache.refresh()


def swap_two_values_through_numpy(model):
    row = model.model.embed_tokens.weight.detach().numpy()[3]
    row[[5, 7]] = row[[7, 5]]


@pytest.mark.parametrize(
    "change",
    [
        edit_one_value,
        edit_one_value_through_data,
        edit_and_refresh,
        swap_two_values_through_numpy,
        lambda model: model.model.embed_tokens.weight.data[2:4, 5].neg_(),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.GELU()),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
        lambda model: model.model.norm.weight.data.mul_(2),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.set_attn_implementation("eager"),
        lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    ],
)
def test_a_change_after_wrapping_misses(cached, change):
    model = cached("llama")
    assert [restored(model), restored(model)] == [0, 39]
    change(model)
    assert [restored(model), restored(model)] == [0, 39]


def test_an_edit_of_an_inference_tensor_misses(cached):
    with torch.inference_mode():
        model = cached("llama")
        assert [restored(model), restored(model)] == [0, 39]
        edit_one_value(model)
        assert [restored(model), restored(model)] == [0, 39]


def test_modules_that_differ_from_the_config_at_wrap_count(cached):
    def with_activation(kind):
        model = make("llama")
        model.model.layers[0].mlp.act_fn = kind()
        return cached(model)

    assert restored(cached("llama")) == 0
    assert [restored(with_activation(kind)) for kind in (torch.nn.GELU, torch.nn.Tanh, torch.nn.GELU)] == [
        0,
        0,
        39,
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_as_transformers_built_it_has_no_alterations_in_its_identity(cached, tmp_path, family):
    """Any further entry would cost it the state that earlier releases stored."""
    model = saved(make(family), tmp_path / "model")
    model.config.pad_token_id = 7
    extra = cached(model).statecache.manifest.identity.extra
    assert extra.keys() - {"rope"} == {"attention", "buffers", "class", "config", "dtype"}


def test_rope_settings_and_the_callers_identity(cached):
    base = cached("llama")
    other = cached(make("llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0}))
    assert [restored(base), restored(other), restored(cached("llama", identity={"hook": "1"}))] == [0, 0, 0]
    assert "identity.extra.rope" in str(base.statecache.manifest.diff(other.statecache.manifest))


def test_quantization_is_the_serve_precision(cached):
    model = make("llama")
    model.config.quantization_config = FineGrainedFP8Config(modules_to_not_convert=["lm_head"])
    precision = cached(model).statecache.manifest.identity.precision
    assert str(precision.formats_for("model.layers.0.mlp.up_proj").weight) == "fp8/block128x128"
    assert str(precision.formats_for("lm_head").weight) == "f32"
    assert [restored(model), restored(cached("llama"))] == [0, 0]


def test_active_adapters(cached, reused):
    def with_adapters():
        config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(make("llama"), config, "one")
        model.add_adapter("two", copy.deepcopy(config))
        return model.eval()

    model, reference = cached(with_adapters()), with_adapters()

    def both(change):
        change(model), change(reference)
        return reused(model, PROMPT, reference=reference)[0]

    assert reused(cached("llama"), PROMPT) == [0]
    counts = [both(lambda each, name=name: each.set_adapter(name)) for name in ("one", "two", "one")]
    assert counts == [0, 0, 39]
    with model.disable_adapter():
        assert reused(model, PROMPT) == [39]
    assert both(lambda each: each.base_model.model.model.layers[0].self_attn.k_proj.scale_layer(2)) == 0
    with pytest.warns(BypassWarning, match="adapters differ"):
        generate(model, PROMPT, adapter_names=["two"])
    assert both(lambda each: each.merge_adapter()) == 0


def with_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(make("llama"), config).eval()


def with_a_layer_in_training():
    model = make("llama", attention_dropout=0.5)
    model.model.layers[0].train()
    return model


ONES = torch.ones(1, 40, dtype=torch.long)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    ("cause", "model", "options"),
    [
        ("inputs_embeds", "llama", lambda: {"inputs_embeds": torch.full((1, 40, 64), 0.1)}),
        ("own position_ids", "llama", lambda: {"position_ids": ONES.cumsum(1) * 2}),
        ("own cache", "llama", lambda: {"cache": DynamicCache()}),
        (
            "other than left padding",
            "llama",
            lambda: {"attention_mask": ONES.index_fill(1, torch.tensor(9), 0)},
        ),
        ("use_cache=False", "llama", lambda: {"use_cache": False}),
        ("cache_implementation", "llama", lambda: {"cache_implementation": "static"}),
        ("has is_causal", "llama", lambda: {"is_causal": False}),
        ("sliding window", lambda: make("moshi", sliding_window=12, ffn_dim=64), dict),
        ("output_hidden_states", "llama", lambda: {"output_hidden_states": True}),
        ("prefill of its own", "llama", lambda: {"prompt_lookup_num_tokens": 3}),
        ("prefill_chunk_size", "jamba", lambda: {"prefill_chunk_size": 16}),
        ("config turns its cache off", lambda: make("mpt", d_model=64, n_heads=4, n_layers=2), dict),
        ("a form of its own", lambda: make("rwkv", attention_hidden_size=64), dict),
        ("a form of its own", lambda: make("minimax", num_local_experts=2, head_dim=16), dict),
        ("training mode", lambda: make("llama").train(), dict),
        ("training mode", with_a_layer_in_training, dict),
        ("isn't causal", lambda: make("gemma3_text", use_bidirectional_attention=True), dict),
        ("prompt tuning", with_prompt_tuning, dict),
        ("sliding window", lambda: make("llama", sliding_window=12), dict),
        ("outside its cache", lambda: make("recurrent_gemma", lru_width=64), dict),
        ("chunk_size is 1", "lfm2", lambda: {"prefill_chunk_size": 1, "attention_mask": ONES.triu(3)}),
    ],
)
def test_what_cannot_be_keyed_bypasses_with_one_warning(cached, daemon, cause, model, options):
    reference = plain(model) if isinstance(model, str) else model()
    model = cached(model if isinstance(model, str) else model())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BypassWarning)
        for _ in range(2):
            assert_same(generate(model, PROMPT, **options()), generate(reference, PROMPT, **options()))
    messages = [str(warning.message) for warning in caught if warning.category is BypassWarning]
    assert len(messages) == 1
    assert cause in messages[0]
    assert model.statecache.last.restored_tokens == ()
    assert model.statecache.stats().admitted == daemon.admin.stats()["lookups"] == 0


def test_a_model_whose_config_turns_the_cache_off_hits_when_asked(cached, reused):
    model, reference = (make("mpt", d_model=64, n_heads=4, n_layers=2) for _ in range(2))
    assert [reused(cached(model), PROMPT, reference=reference, use_cache=True)[0] for _ in range(2)] == [
        0,
        39,
    ]


def test_prompt_tuning_that_is_added_after_wrapping_bypasses(cached, reused):
    model = cached("llama")
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.warns(BypassWarning, match="prompt tuning"):
        tuned.eval().generate(input_ids=torch.tensor([PROMPT]), attention_mask=ONES, max_new_tokens=2)
    assert model.statecache.drain()
    assert reused(model, PROMPT) == [0]


def test_an_adapter_whose_dropout_is_on_bypasses(cached):
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False, lora_dropout=0.5)
    model = cached(peft.get_peft_model(make("llama"), config))
    with pytest.warns(BypassWarning, match="training mode"):
        generate(model, PROMPT)
    assert [restored(model.eval()), restored(model)] == [0, 39]


@pytest.mark.parametrize(("family", "setting"), [("lfm2", "conv_bias"), ("mamba2", "use_bias")])
def test_state_that_padding_has_changed_is_not_stored(cached, reused, family, setting):
    reference = make(family, **{setting: True})
    for name, parameter in reference.named_parameters():
        if name.endswith("in_proj.bias"):
            parameter.data.fill_(0.5)
    model = cached(copy.deepcopy(reference))
    with pytest.warns(BypassWarning, match="padding changes"):
        assert_same(generate(model, text(9, 2), PROMPT), generate(reference, text(9, 2), PROMPT))
    assert model.statecache.drain()
    assert [reused(model, [*text(9, 2), *more], reference=reference)[0] for more in ([2], [2, 3])] == [0, 10]


def test_a_model_that_attends_to_its_padding_is_not_cached_with_any(cached, reused):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    reference = make("git", vision_config=vision | {"image_size": 8, "patch_size": 4})
    with pytest.warns(BypassWarning, match="padding changes"):
        reused(cached(copy.deepcopy(reference)), PROMPT, [*PROMPT, 2, 3, 4], reference=reference)


def llama4():
    """Its queries are scaled from the 64th column on, where a real one's are from the 8,192nd."""
    sizes = {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 2, "moe_layers": []}
    return make("llama4_text", floor_scale=64, no_rope_layers=[1, 0, 1, 0], **sizes)


def test_a_row_is_not_stored_from_columns_that_change_its_state(cached, reused):
    model, reference, short = cached(llama4()), llama4(), text(20, 2)
    with pytest.warns(BypassWarning, match="padding changes the model's state past 63 columns"):
        assert_same(generate(model, short, text(70, 3)), generate(reference, short, text(70, 3)))
    assert model.statecache.drain()
    assert reused(model, [*short, 2], reference=reference) == [0]
    assert [reused(model, text(70, 3) + more, reference=reference)[0] for more in ([], [2])] == [0, 70]


def test_a_padded_reply_that_reaches_such_columns_is_not_stored(cached, reused):
    model, reference = cached(llama4()), llama4()
    short, long = generate(model, text(20, 2), text(60, 3)).sequences.tolist()
    assert model.statecache.drain()
    assert [reused(model, row, reference=reference)[0] for row in (short[40:], long)] == [20, 67]


def test_token_healing_bypasses(cached, monkeypatch):
    model = cached("llama")
    monkeypatch.setattr(model, "heal_tokens", lambda ids, tokenizer: ids[:, 1:])
    with pytest.warns(BypassWarning, match="token_healing"):
        generate(model, PROMPT, token_healing=True)
    assert model.statecache.stats().admitted == 0


def test_an_image_bypasses(cached):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = CONFIG_MAPPING["llava"](
        text_config=DENSE | {"model_type": "llama"},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        image_token_index=3,
    )
    reference = AutoModelForImageTextToText.from_config(config).eval()
    model = cached(copy.deepcopy(reference))
    prompt = [3] * 4 + PROMPT
    with pytest.warns(BypassWarning, match="mm_encoder_outputs|pixel_values"):
        outputs = [
            generate(model, prompt, pixel_values=torch.full((1, 3, 8, 8), shade)) for shade in (0.0, 1.0)
        ]
    assert_same(outputs[1], generate(reference, prompt, pixel_values=torch.ones(1, 3, 8, 8)))
    assert model.statecache.stats().admitted == 0


def test_bad_settings_are_errors(cached):
    with pytest.raises(statecache.Error, match="q8_0"):
        cached("llama", cache_type="q8_o")
    with pytest.raises(ValueError, match="timeout is 0"):
        cached("llama", timeout=0)
    with pytest.raises(TypeError, match="Linear has no generate"):
        cached(torch.nn.Linear(1, 1))
