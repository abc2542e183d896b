"""Small random models, the same in every process, and ways to look at what they do."""

import contextlib
import functools
from unittest import mock

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from statecache.transformers import _request

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 200
PAD = 0

SIZE = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 4, "initializer_range": 0.2}
SIZE |= {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": None}
DENSE = SIZE | {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": DENSE,
    "gemma3_text": DENSE | {"head_dim": 16, "sliding_window": 12, "sliding_window_pattern": 2},
    "deepseek_v3": DENSE
    | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 16, "first_k_dense_replace": 4}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "qwen3_5_text": DENSE
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"] * 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "lfm2": DENSE | {"full_attn_idxs": [1, 3]},
    "mamba2": SIZE | {"num_heads": 8, "head_dim": 16, "chunk_size": 8, "state_size": 8, "n_groups": 2},
    "jamba": DENSE | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1},
}
CUT_ANYWHERE = ["llama", "deepseek_v3"]
WITH_CHECKPOINTS = [family for family in FAMILIES if family not in CUT_ANYWHERE]


def make(family, seed=0, **settings):
    if family == REAL:
        return AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)
    torch.manual_seed(seed)
    config = CONFIG_MAPPING[family](**(FAMILIES.get(family, DENSE) | settings))
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # Random gates forget within a few tokens, and a wrong recurrent state would go unnoticed.
        if name.endswith("A_log"):
            parameter.data.fill_(-4)
    return model


@functools.cache
def plain(family):
    """The reference, which is never wrapped."""
    return make(family)


def text(length, seed):
    tokens = torch.randint(10, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
    return [10 + seed, *tokens[1:]]  # texts of different seeds part ways at once


def generate(model, *prompts, **options):
    """Pads on the left."""
    columns = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (columns - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (columns - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    options = {"max_new_tokens": 8, "do_sample": False, "attention_mask": mask} | options
    torch.manual_seed(1)
    return model.generate(ids, return_dict_in_generate=True, output_logits=True, **options)


def assert_same(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=5e-4, rtol=1e-4)


def contents(cache):
    tensors = {}
    for index, layer in enumerate(cache.layers):
        parts = {name: getattr(layer, name, None) for name in ("keys", "values")}
        parts |= {name: getattr(layer, name, [None])[0] for name in ("conv_states", "recurrent_states")}
        tensors |= {f"{index}.{name}": part.clone() for name, part in parts.items() if part is not None}
    return tensors


@contextlib.contextmanager
def watching():
    """Records the tokens in each of the adapter's own forward passes, and the cache before the first.
    A hook would bypass the cache."""
    seen = {"fed": []}
    forward = _request.forward

    def note(model, tokens, cache, **inputs):
        seen.setdefault("cache", contents(cache))
        seen["fed"].append(tokens.numel())
        return forward(model, tokens, cache, **inputs)

    with mock.patch.object(_request, "forward", note):
        yield seen
