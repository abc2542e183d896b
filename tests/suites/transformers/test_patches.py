"""Hooks and patched code, before `wrap`, after it, and in the middle of a call."""

import contextlib
import functools
import warnings
from unittest import mock

import accelerate.hooks
import pytest
import torch
from models import assert_same, generate, make, text
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, StoppingCriteria
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.llama import modeling_llama

from statecache.transformers import BypassWarning

PROMPT = text(40, 1)


def mlp(model):
    return model.model.layers[0].mlp


def tripled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 3 * function(*args, **kwargs))


def hook(model, scale=3):
    return mlp(model).register_forward_hook(lambda _, __, output: scale * output)


def pre_hook(model):
    return mlp(model).register_forward_pre_hook(lambda _, inputs: 3 * inputs[0])


def global_hook(model):
    def steer(module, _, output):
        return 3 * output if module is mlp(model) else output

    return torch.nn.modules.module.register_module_forward_hook(steer)


def instance_forward(model):
    return mock.patch.object(mlp(model), "forward", tripled(mlp(model).forward))


def borrowed_forward(model):
    return mock.patch.object(mlp(model), "forward", model.model.layers[1].mlp.forward)


def class_forward(_):
    return mock.patch.object(modeling_llama.LlamaMLP, "forward", tripled(modeling_llama.LlamaMLP.forward))


def borrowed_class_forward(_):
    return mock.patch.object(modeling_llama.LlamaMLP, "forward", torch.nn.Identity.forward)


def module_function(_):
    return mock.patch.object(modeling_llama, "rotate_half", tripled(modeling_llama.rotate_half))


def torch_function(_):
    return mock.patch.object(torch.nn.functional, "silu", tripled(torch.nn.functional.silu))


def attention_function(_):
    attend = AttentionInterface()["sdpa"]

    def flatly(*args, **kwargs):
        return attend(*args, **kwargs | {"scaling": 0.01})

    return mock.patch.dict(AttentionInterface._global_mapping, sdpa=flatly)


def another_torch_function(_):
    return mock.patch.object(torch.nn.functional, "silu", torch.nn.functional.gelu)


def torch_function_with_arguments(_):
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=0.5)
    return mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attend)


def another_familys_function(_):
    return mock.patch.object(modeling_llama, "apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb)


def attention_with_arguments(_):
    attend = functools.partial(AttentionInterface()["sdpa"], is_causal=True)
    return mock.patch.dict(AttentionInterface._global_mapping, sdpa=attend)


class Triple(torch.nn.Module):
    def forward(self, values):
        return 3 * values


def own_module(model):
    return mock.patch.dict(mlp(model)._modules, act_fn=Triple())


class Steering(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return 3 * output


@contextlib.contextmanager
def own_accelerate_hook(model):
    accelerate.hooks.add_hook_to_module(mlp(model), Steering())
    yield
    accelerate.hooks.remove_hook_from_module(mlp(model))


@contextlib.contextmanager
def forward_under_accelerate(model):
    with instance_forward(model):
        accelerate.hooks.add_hook_to_module(mlp(model), accelerate.hooks.AlignDevicesHook("cpu"))
        yield
        accelerate.hooks.remove_hook_from_module(mlp(model))


PATCHES = [hook, pre_hook, global_hook, instance_forward, borrowed_forward, class_forward]
PATCHES += [borrowed_class_forward, module_function, torch_function, attention_function, own_module]
PATCHES += [own_accelerate_hook, forward_under_accelerate]
PATCHES += [another_torch_function, torch_function_with_arguments, another_familys_function]
PATCHES += [attention_with_arguments]


def patched_output(patch):
    reference = make("llama")
    with patch(reference):
        return generate(reference, PROMPT)


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("is_before_wrap", [False, True])
def test_a_patched_model_neither_restores_nor_stores(cached, reused, patch, is_before_wrap):
    assert reused(cached("llama"), PROMPT[:20]) == [0]
    expected = patched_output(patch)
    model = make("llama") if is_before_wrap else cached("llama")
    with patch(model), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BypassWarning)
        model = cached(model) if is_before_wrap else model
        for _ in range(2):
            assert_same(generate(model, PROMPT), expected)
    assert ["identity" in str(each.message) for each in caught if each.category is BypassWarning] == [True]
    assert model.statecache.stats().admitted == 0
    assert reused(model, PROMPT) == [20]


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_that_the_identity_names_hits_only_with_that_patch(cached, reused, patch):
    expected = patched_output(patch)
    for restored in (0, 39):
        model = cached("llama", identity={"steering": "1"})
        assert reused(model, PROMPT) == [restored]
        with patch(model):
            assert_same(generate(model, PROMPT), expected)
        assert model.statecache.last.restored_tokens == (restored,)
        assert model.statecache.drain()


def test_the_values_that_a_named_hook_is_bound_to_count(cached):
    model = cached("llama", identity={"steering": "1"})
    for scale, restored in ((3, 0), (4, 0), (torch.tensor(5), 0), (torch.tensor(6), 0), (3, 39)):
        with hook(model, scale):
            generate(model, PROMPT)
        assert model.statecache.last.restored_tokens == (restored,)
        assert model.statecache.drain()


VECTOR = 0


def shifted(values):
    return values + VECTOR


@pytest.mark.parametrize("steer", [lambda _, __, out: out + VECTOR, lambda _, __, out: shifted(out)])
def test_the_globals_that_a_named_hook_reads_count(cached, monkeypatch, steer):
    model = cached("llama", identity={"steering": "1"})
    mlp(model).register_forward_hook(steer)
    for vector, restored in ((3, 0), (4, 0), (torch.tensor(5), 0), (torch.tensor(6), 0), (3, 39)):
        monkeypatch.setitem(globals(), "VECTOR", vector)
        generate(model, PROMPT)
        assert model.statecache.last.restored_tokens == (restored,)
        assert model.statecache.drain()


def test_a_function_that_is_swapped_for_its_namesake_after_wrap_counts(cached, reused):
    model = cached("llama")
    assert reused(model, PROMPT) == [0]
    patch = mock.patch.object(torch.nn.functional, "linear", torch.ops.aten.linear)
    with patch, pytest.warns(BypassWarning, match="functional.linear"):
        generate(model, PROMPT)
    assert reused(model, PROMPT) == [39]


def test_another_familys_kernel_function_counts_before_wrap(cached):
    patch = mock.patch.object(modeling_llama, "apply_rotary_pos_emb", modeling_gemma3.apply_rotary_pos_emb)
    with patch, pytest.warns(BypassWarning, match="apply_rotary_pos_emb"):
        generate(cached("llama"), PROMPT)


def test_a_compiled_function_still_hits(cached, reused):
    model = cached("llama")
    assert reused(model, PROMPT) == [0]
    compiled = torch.compile(modeling_llama.rotate_half, backend="eager")
    with mock.patch.object(modeling_llama, "rotate_half", compiled):
        assert [reused(model, PROMPT) for _ in range(2)] == [[39], [39]]


def capture_outputs(model):
    model(torch.tensor([PROMPT]), output_hidden_states=True)
    assert model.model.layers[0]._forward_hooks


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


@pytest.mark.parametrize(
    "change",
    [
        capture_outputs,
        compile_forward,
        lambda model: model.enable_input_require_grads(),
        lambda model: model.gradient_checkpointing_enable(),
        lambda model: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True),
    ],
)
def test_what_transformers_accelerate_and_torch_install_still_hits(cached, reused, change):
    assert reused(cached("llama"), PROMPT) == [0]
    model = make("llama")
    change(model)
    assert reused(cached(model), PROMPT) == [39]


class AtEachStep(StoppingCriteria):
    def __init__(self, actions):
        self.actions = actions

    def __call__(self, input_ids, scores, **_):
        self.actions.get(input_ids.shape[1] - len(PROMPT), list)()
        return torch.zeros(len(input_ids), dtype=torch.bool)


@contextlib.contextmanager
def edit_through_data(model):
    weight = mlp(model).up_proj.weight.data
    weight[3, 5] += 1
    yield


@contextlib.contextmanager
def edit_and_undo(model):
    with torch.no_grad():
        mlp(model).up_proj.weight.neg_()
        yield
        mlp(model).up_proj.weight.neg_()


@pytest.mark.parametrize("change", [hook, edit_through_data, edit_and_undo])
def test_a_change_in_the_middle_of_a_call_keeps_its_reply_out(cached, reused, caplog, change):
    model, stack = cached("llama"), contextlib.ExitStack()
    actions = {2: lambda: stack.enter_context(change(model)), 5: stack.close}
    reply = generate(model, PROMPT, stopping_criteria=[AtEachStep(actions)]).sequences[0].tolist()
    assert model.statecache.drain()
    assert reused(cached("llama"), reply) == [40]
    assert caplog.text.count("changed during a call") == 1


REMOTE_CODE = """
from transformers import GenerationMixin, LlamaConfig, LlamaForCausalLM, PreTrainedModel

class Remote(PreTrainedModel, GenerationMixin):
    config_class = LlamaConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.inner = LlamaForCausalLM(config)
        self.post_init()

    def forward(self, input_ids, position_ids=None, attention_mask=None, cache=None, **inputs):
        embeddings = SCALE * self.inner.model.embed_tokens(input_ids)
        return self.inner(None, attention_mask, position_ids, cache, embeddings, **inputs)
"""


def test_a_checkpoints_own_code_counts_and_needs_no_identity(cached, reused, tmp_path):
    def load(scale):
        directory = tmp_path / f"scale{scale}"
        config = make("llama").config
        config.auto_map = {"AutoModelForCausalLM": "remote.Remote"}
        config.save_pretrained(directory)
        (directory / "remote.py").write_text(REMOTE_CODE.replace("SCALE", str(scale)))
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(directory)
        return AutoModelForCausalLM.from_config(config, trust_remote_code=True).eval()

    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")):
        assert [reused(cached(load(scale)), PROMPT, reference=load(scale))[0] for scale in (1, 2, 1)] == [
            0,
            0,
            39,
        ]
