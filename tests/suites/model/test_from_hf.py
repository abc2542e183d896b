"""`manifest from-hf` against the caches that transformers builds for small random models."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModel, DynamicCache

CLI = Path(__file__).parents[3] / "build/release/bin/statecache"
DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

# Sizes differ from each other, so that a swapped axis shows.
SIZE = {"vocab_size": 50, "hidden_size": 96, "num_hidden_layers": 8, "pad_token_id": 0, "eos_token_id": 1}
DENSE = SIZE | {"intermediate_size": 16, "num_attention_heads": 4}
GROUPED = DENSE | {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 7}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 3}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
SHARED_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
NO_EXPERTS = {"first_k_dense_replace": 8}
LATENT = DENSE | NO_EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 40, "q_lora_rank": 16}
DELTA = GROUPED | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 3,
}
MAMBA2 = GROUPED | {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

CASES = [
    ("llama", GROUPED),
    ("llama", DENSE | {"head_dim": 16}),
    ("mistral", GROUPED | WINDOW),
    ("mistral", GROUPED | {"sliding_window": None}),
    ("mixtral", GROUPED | LOCAL_EXPERTS),
    ("gemma", GROUPED),
    ("glm4_moe", GROUPED | NO_EXPERTS),
    ("gpt2", {"vocab_size": 50, "n_embd": 96, "n_layer": 3, "n_head": 4}),
    ("gpt_neox", DENSE),
    ("granite", GROUPED),
    ("olmo2", GROUPED),
    ("phi3", GROUPED | WINDOW),
    ("starcoder2", DENSE | WINDOW),
    ("qwen2", GROUPED | WINDOW | {"max_window_layers": 3}),
    ("qwen2", GROUPED | QWEN_WINDOW),
    ("qwen3", GROUPED | QWEN_WINDOW),
    ("qwen2_moe", GROUPED | SHARED_EXPERTS | QWEN_WINDOW),
    ("qwen3_moe", GROUPED | EXPERTS | WINDOW),
    ("gemma2", DENSE | WINDOW),
    ("gemma3_text", DENSE | WINDOW),
    ("gemma3_text", GROUPED | WINDOW | {"sliding_window_pattern": 3}),
    ("gpt_oss", GROUPED | LOCAL_EXPERTS),
    ("cohere2", GROUPED | WINDOW),
    ("olmo3", GROUPED | WINDOW),
    ("deepseek_v2", LATENT),
    ("deepseek_v3", LATENT | {"qk_rope_head_dim": 8}),
    ("qwen3_next", DELTA | SHARED_EXPERTS),
    ("qwen3_5_text", DELTA | {"full_attention_interval": 3}),
    ("qwen3_5_moe_text", DELTA | SHARED_EXPERTS),
    ("lfm2", GROUPED | {"full_attn_idxs": [2, 5]}),
    ("jamba", GROUPED | {"num_experts": 2, "use_mamba_kernels": False}),
    ("mamba", SIZE),
    ("mamba2", SIZE | {"num_heads": 16, "head_dim": 12, "chunk_size": 8}),
    ("bamba", MAMBA2 | {"attn_layer_indices": [1, 6]}),
    ("granitemoehybrid", MAMBA2 | LOCAL_EXPERTS | {"layer_types": ["mamba", "attention"] * 4}),
    ("falcon_h1", MAMBA2 | {"mamba_d_ssm": 60}),
    ("gemma3", {"text_config": DENSE | WINDOW, "vision_config": VISION}),
    ("llava", {"text_config": GROUPED | {"model_type": "llama"}, "vision_config": VISION}),
    ("qwen3_5", {"text_config": DELTA, "vision_config": VISION | {"num_attention_heads": 2}}),
]


def from_hf(path, *flags):
    line = [CLI, "manifest", "from-hf", path, "--weights", "random", *flags]
    return subprocess.run(line, capture_output=True, text=True, timeout=60)


def described(manifest, tokens):
    """Each tensor's shape, dtype and window, for a prompt of that length."""
    tensors = {}
    for entry in manifest["tensors"]:
        window = entry.get("window")
        extents = {"batch": 1, "prefix_tokens": min(tokens, window - 1) if window else tokens}
        shape = [extents.get(axis, axis) for axis in entry["shape"]]
        layers = entry["layers"]
        for layer in range(layers) if isinstance(layers, int) else layers:
            tensors[entry["name"].format(layer=layer)] = (shape, entry["dtype"], window)
    return tensors


def built(model, tokens):
    """The same, from the model's cache after a prefill and one decode step."""
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        for count in (tokens - 1, 1):
            model(torch.randint(2, 50, (1, count)), cache=cache)
    names = ("latent", "rope") if hasattr(model.config, "kv_lora_rank") else ("key", "value")
    tensors = {}
    for index, layer in enumerate(cache.layers):
        parts = {
            names[0]: getattr(layer, "keys", None),
            names[1]: getattr(layer, "values", None),
            "conv": getattr(layer, "conv_states", [None])[0],
            "recurrent": getattr(layer, "recurrent_states", [None])[0],
        }
        window = getattr(layer, "sliding_window", None)
        for part, tensor in parts.items():
            if tensor is not None:
                tensors[f"layers.{index}.{part}"] = (list(tensor.shape), DTYPES[tensor.dtype], window)
    return tensors


@pytest.mark.parametrize(("model_type", "fields"), CASES, ids=[model_type for model_type, _ in CASES])
def test_the_manifest_describes_the_real_cache(model_type, fields, tmp_path):
    # One config has only the fields above, like an old one. The other is as transformers saves it.
    sparse = tmp_path / "sparse.json"
    sparse.write_text(json.dumps({"model_type": model_type, "torch_dtype": "bfloat16"} | fields))
    config = CONFIG_MAPPING[model_type].from_json_file(sparse)
    config.save_pretrained(tmp_path)
    model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    caches = {tokens: built(model, tokens) for tokens in (5, 11)}
    for path in (sparse, tmp_path / "config.json"):
        run = from_hf(path)
        assert run.returncode == 0, run.stderr
        for tokens, cache in caches.items():
            assert described(json.loads(run.stdout), tokens) == cache, path.name


@pytest.mark.parametrize("model_type", ["t5", "bert", "mllama", "rwkv", "paligemma", "gemma3n"])
def test_another_architecture_is_refused_by_name(model_type, tmp_path):
    CONFIG_MAPPING[model_type]().save_pretrained(tmp_path)
    run = from_hf(tmp_path / "config.json")
    assert (run.returncode, run.stdout) == (2, "")
    assert f"can't describe model type '{model_type}" in run.stderr


def test_every_known_family_has_a_case(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "other"}')
    known = re.search("the known ones are (.*)", from_hf(tmp_path / "config.json").stderr)[1]
    assert set(known.split(", ")) <= {model_type for model_type, _ in CASES}
