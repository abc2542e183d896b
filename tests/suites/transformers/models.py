"""Small random models, the same in every process, and ways to look at what they do."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from statecache.transformers import _batch

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 200
PAD = 0

SIZE = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 4, "initializer_range": 0.2}
SIZE |= {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": None}
DENSE = SIZE | {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
LATENT = DENSE | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 16, "first_k_dense_replace": 4}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LINEAR = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# With few heads many scores would be exactly 0, and the choice among those isn't defined.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 8}
QWEN_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 32}
QWEN_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 2}
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
FAMILIES = {
    "llama": DENSE,
    "gemma3_text": DENSE | {"head_dim": 16, "sliding_window": 12, "sliding_window_pattern": 2},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | INDEXER,
    "deepseek_v4": SIZE
    | INDEXER
    | EXPERTS
    | {"num_attention_heads": 4, "head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16}
    | {"layer_types": ["sliding_attention", CSA, HCA, CSA], "compress_rates": {CSA: 4, HCA: 16}}
    | {"sliding_window": 6, "hc_mult": 2, "hc_sinkhorn_iters": 2, "mlp_layer_types": ["moe"] * 4},
    "qwen3_5_text": DENSE | LINEAR | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": DENSE | {"full_attn_idxs": [1, 3]},
    "mamba2": SIZE | {"num_heads": 8, "head_dim": 16, "chunk_size": 8, "state_size": 8, "n_groups": 2},
    "jamba": DENSE | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1},
}
# These take part only in the tests of what is particular to them.
_SHORT = {"rope_theta": 1e4, "original_max_position_embeddings": 48, "short_factor": [1.0] * 8}
LONGROPE = _SHORT | {"rope_type": "longrope", "factor": 4.0, "long_factor": [4.0] * 8}
_QWEN4 = DENSE | LINEAR | QWEN_INDEXER | {"layer_types": ["linear_attention", "indexed_attention"] * 2}
_QWEN4 |= {"hc_count": 2, "hc_lowrank": 8}
OTHERS = {
    "glm_moe_dsa": LATENT | INDEXER | {"indexer_types": ["full", "shared", "full", "shared"]},
    "qwen4_text": _QWEN4,
    "qwen4_exp_text": _QWEN4
    | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"shared_expert_intermediate_size": 16, "ple_layer_ids": [1], "ple_embed_dim": 32, "eos_token_id": 9}
    | {"ngram_vocab_size_base": 500, "heads_per_ngram": 2, "split_ngram_parts": 1},
    "phi3": DENSE | {"original_max_position_embeddings": 48, "rope_parameters": LONGROPE},
}
CUT_ANYWHERE = ["llama", "deepseek_v3", "deepseek_v32"]
WITH_CHECKPOINTS = [family for family in FAMILIES if family not in CUT_ANYWHERE]


def make(family, seed=0, **settings):
    if family == REAL:
        return AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)
    torch.manual_seed(seed)
    config = CONFIG_MAPPING[family](**copy.deepcopy((FAMILIES | OTHERS).get(family, DENSE) | settings))
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # Random gates forget within a few tokens, and a wrong recurrent state would go unnoticed.
        if name.endswith("A_log"):
            parameter.data.fill_(-4)
    if any("indexer" in name for name, _ in model.named_modules()):
        # A token of zeros gives every key one score, and the choice among those isn't defined.
        model.get_input_embeddings().weight.data[PAD].normal_(std=0.2)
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
    forward = _batch.forward

    def note(model, tokens, cache, **inputs):
        seen.setdefault("cache", contents(cache))
        seen["fed"].append(tokens.numel())
        return forward(model, tokens, cache, **inputs)

    with mock.patch.object(_batch, "forward", note):
        yield seen
