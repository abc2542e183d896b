"""`manifest from-hf` and `size` against the caches that transformers builds for small random models, and for
every type of language model that it has."""

import importlib
import json
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModel
from transformers.models.auto import modeling_auto

CLI = Path(__file__).parents[3] / "build/release/bin/statecache"
DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.int64: "i64"}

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

INDEXER = {"index_head_dim": 72, "index_n_heads": 2, "index_topk": 4}
POOLED = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 20, "indexer_budget": 8}
QWEN4 = DELTA | POOLED | {"indexer_compress_ratio": 4, "head_dim": 32, "partial_rotary_factor": 0.25}
KDA = {"kda_layers": [1, 2, 4, 5, 7], "full_attn_layers": [3, 6, 8], "num_heads": 3, "head_dim": 8}
NEMOTRON = GROUPED | {"mamba_num_heads": 4, "mamba_head_dim": 10, "ssm_state_size": 6, "n_groups": 2}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 12, "long_factor": [2.0] * 12}

# Configs in their makers' spelling, where that isn't the one that transformers saves.
SPELLINGS = [
    ("deepseek_v4", DENSE | {"compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 0], "sliding_window": 7}),
    ("deepseek_v32", LATENT | INDEXER),
    ("glm_moe_dsa", LATENT | INDEXER | {"index_topk_freq": 3, "index_skip_topk_offset": 3}),
    ("glm_moe_dsa", LATENT | INDEXER | {"index_topk_pattern": "FSSFFSFS"}),
    ("qwen4_text", QWEN4),
    ("qwen4_exp_text", QWEN4 | {"ple_layer_ids": [2], "ple_conv_kernel_size": 3}),
    (
        "kimi_linear",
        LATENT | {"qk_rope_head_dim": 8, "linear_attn_config": KDA | {"short_conv_kernel_size": 3}},
    ),
    (
        "minimax_m3_vl_text",
        GROUPED
        | {
            "head_dim": 64,
            "sparse_attention_config": {
                "sparse_attention_freq": [0, 0, 1, 1, 0, 1, 1, 1],
                "sparse_index_dim": 80,
                "sparse_num_index_heads": 2,
            },
        },
    ),
    ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M*EM*-"}),
    ("nemotron_h", NEMOTRON | {"layers_block_type": ["mamba", "moe", "attention", "mlp"] * 2}),
    ("gemma4_text", GROUPED | WINDOW | {"global_head_dim": 40, "num_global_key_value_heads": 1}),
    ("gemma4_text", GROUPED | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("gemma4_text", GROUPED | WINDOW | {"num_kv_shared_layers": 2}),
    ("gemma3n_text", GROUPED | WINDOW | {"num_kv_shared_layers": 3}),
    ("llama4_text", GROUPED | {"attention_chunk_size": 6, "no_rope_layers": []}),
    ("llama4_text", GROUPED | {"no_rope_layers": [1, 0] * 4}),
    ("smollm3", GROUPED | WINDOW | {"use_sliding_window": True}),
    ("exaone4", GROUPED | WINDOW),
    ("mimo_v2_flash", GROUPED | {"sliding_window_size": 7, "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0, 1, 1]}),
    (
        "step3p5",
        DENSE
        | WINDOW
        | {
            "num_attention_groups": 2,
            "num_nextn_predict_layers": 2,
            "layer_types": ["full_attention", "sliding_attention"] * 5,
        },
    ),
    ("falcon_mamba", SIZE | {"expand": 16, "intermediate_size": 192}),
    ("falcon", DENSE | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("falcon", DENSE | {"multi_query": False}),
    ("longcat_flash", {"num_layers": 3, "vocab_size": 50}),
    ("phi3", GROUPED | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 8}),
]

SWEPT_LAYERS = 8  # more than any pattern's period

# Fields without which a type's default config makes no model.
COMPLETIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * SWEPT_LAYERS},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [16] * 4}},
    "longcat_flash": {"num_layers": SWEPT_LAYERS // 2},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp_text": POOLED | {"indexer_head_dim": 256, "indexer_compress_ratio": 4},
}

# Their own code needs values, or they have no config without a checkpoint.
NOT_SWEPT = {"granite4_vision_text", "jetmoe", "musicgen", "musicgen_melody"}

# The types that are refused. Every other one must come out right.
REFUSED = """
    bart bert bert-generation big_bird bigbird_pegasus blenderbot blenderbot-small blt camembert cpmant
    data2vec-text dbrx diffusion_gemma_text doge dory dots3_note_text electra ernie git gpt_neo hrm_text
    inkling2_loop_text inkling2_text inkling_text kolibri1_1 marian mbart megatron-bert modernbert-decoder
    moshi mpt mvp openai-gpt pegasus plbart pp_formulanet_text prophetnet recurrent_gemma reformer rembert
    roberta roberta-prelayernorm roc_bert roformer rwkv t5gemma2_text trocr unlimited_ocr_text whisper xlm
    xlm-roberta xlm-roberta-xl xlnet xlstm xmod zamba zamba2 zaya
""".split()  # noqa: SIM905


def statecache(*words):
    return subprocess.run([CLI, *map(str, words)], capture_output=True, text=True, timeout=60)


def from_hf(path, *flags):
    return statecache("manifest", "from-hf", path, "--weights", "random", "--prompt-tokens", 5, *flags)


def described(manifest, tokens):
    """Each tensor's shape, dtype and window, with unfinished groups padded as transformers pads them."""

    def extent(axis, window):
        match axis:
            case "prefix_tokens":
                return min(tokens, window - 1) if window else tokens
            case {"prefix_tokens_div": group}:
                return -(-tokens // group)
            case {"prefix_tokens_rem": group}:
                return group
        return 1 if axis == "batch" else axis

    tensors = {}
    for entry in manifest["tensors"]:
        window, layers = entry.get("window"), entry["layers"]
        name = entry["name"].replace("latent", "key").replace("rope", "value")
        for layer in range(layers) if isinstance(layers, int) else layers:
            shape = [extent(axis, window) for axis in entry["shape"]]
            tensors[name.format(layer=layer)] = (shape, entry["dtype"], window)
    for name in [name for name in tensors if name.endswith(".overlap")]:
        tensors[name.replace("overlap", "pending")][0][1] += tensors.pop(name)[0][1]
    return tensors


def held(cache):
    """The same from a cache, and its bytes. A tensor that isn't known here keeps its attribute's name."""
    names = {"keys": "key", "values": "value", "conv_states": "conv.{}", "recurrent_states": "recurrent.{}"}
    names |= {"compressed_states": "{}", "compression_tails": "{}.pending"}
    found = [
        (number, "recurrent", each, None) for number, each in enumerate(getattr(cache, "linear_cache", []))
    ]
    for number, layer in enumerate(cache.layers):
        for attribute, value in vars(layer).items():
            window = getattr(layer, "sliding_window", None) if attribute in ("keys", "values") else None
            for key, each in value.items() if isinstance(value, dict) else [("", value)]:
                found.append(
                    (number, names.get(attribute, attribute).format(key).removesuffix(".0"), each, window)
                )
    found = [each for each in found if torch.is_tensor(each[2]) and each[2].ndim > 1 and each[2].numel()]
    tensors = {
        f"layers.{number}.{part}": (list(tensor.shape), DTYPES[tensor.dtype], window)
        for number, part, tensor, window in found
    }
    return tensors, sum(tensor.nbytes for _, _, tensor, _ in found)


def cache_after(model, *steps):
    cache = None
    with torch.no_grad():
        for count in steps:
            tokens = torch.full((1, count), 3, device=model.device)
            cache = model(input_ids=tokens, use_cache=True, **({"cache": cache} if cache else {})).cache
    return held(cache)


class NoExperts(torch.nn.Module):
    """Routing needs values, which the meta device doesn't have."""

    def forward(self, hidden, *_, **__):
        return hidden


def weightless(config):
    """The model on the meta device, which works out shapes and nothing else."""
    build = AutoModel.from_config
    if type(config) not in AutoModel._model_mapping:
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        classes = [
            each for name, each in vars(module).items() if name.endswith("Model") and "PreTrained" not in name
        ]
        build = next(
            each for each in classes if getattr(each, "config_class", None) is type(config)
        )._from_config
    with torch.device("meta"):
        model = build(config, dtype=torch.bfloat16).eval()
    for name, _ in list(model.named_modules()):
        if name.endswith(".experts"):
            model.set_submodule(name, NoExperts())
    return model


def check(path, caches):
    run = from_hf(path, "--dtype", "bf16")
    assert run.returncode == 0, run.stderr
    for tokens, (tensors, size) in caches.items():
        assert described(json.loads(run.stdout), tokens) == tensors, path.name
        sized = statecache("size", path, "--prompt-tokens", tokens, "--json")
        assert json.loads(sized.stdout)["engine_bytes"] == size, path.name


def sparse_and_saved(model_type, fields, folder):
    """One file has only those fields, like an old config. The other is as transformers saves it."""
    sparse = folder / "sparse.json"
    sparse.write_text(json.dumps({"model_type": model_type, "torch_dtype": "bfloat16"} | fields))
    config = CONFIG_MAPPING[model_type].from_json_file(sparse)
    config.save_pretrained(folder)
    return config, (sparse, folder / "config.json")


@pytest.mark.parametrize(("model_type", "fields"), CASES, ids=[model_type for model_type, _ in CASES])
def test_the_manifest_describes_the_cache_after_a_decode_step(model_type, fields, tmp_path):
    config, paths = sparse_and_saved(model_type, fields, tmp_path)
    model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    caches = {tokens: cache_after(model, tokens - 1, 1) for tokens in (5, 11)}
    for path in paths:
        check(path, caches)


@pytest.mark.parametrize(("model_type", "fields"), SPELLINGS, ids=[model_type for model_type, _ in SPELLINGS])
def test_a_makers_own_fields_mean_what_they_do_to_transformers(model_type, fields, tmp_path):
    config, paths = sparse_and_saved(model_type, fields, tmp_path)
    model = weightless(config)
    caches = {tokens: cache_after(model, tokens) for tokens in (8, 11)}
    for path in paths:
        check(path, caches)


def language_model_types():
    """Those of causal models, and of the language models within multimodal ones."""
    types = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    types |= {name for name in CONFIG_MAPPING.keys() if name.endswith("_text")}  # noqa: SIM118
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    types = {name for name in types if not name.endswith("_text") or name.removesuffix("_text") in multimodal}
    return sorted(name for name in types - NOT_SWEPT if "text_config" not in CONFIG_MAPPING[name].sub_configs)


@pytest.mark.parametrize("model_type", language_model_types())
def test_every_type_is_exact_or_refused(model_type, tmp_path):
    fields = (
        {} if model_type in REFUSED else {"num_hidden_layers": SWEPT_LAYERS} | COMPLETIONS.get(model_type, {})
    )
    config = CONFIG_MAPPING[model_type](**fields)
    config.save_pretrained(tmp_path)
    if model_type in REFUSED:
        run = from_hf(tmp_path)
        assert (run.returncode, run.stdout) == (2, "")
        assert "Write a manifest by hand" in run.stderr
    else:
        check(tmp_path, {5: cache_after(weightless(config), 5)})


@pytest.mark.parametrize(
    "model_type", ["t5", "mllama", "paligemma", "idefics", "modernbert", "vit", "whisper"]
)
def test_what_is_not_a_causal_text_model_is_refused(model_type, tmp_path):
    CONFIG_MAPPING[model_type]().save_pretrained(tmp_path)
    run = from_hf(tmp_path)
    assert (run.returncode, run.stdout) == (2, "")
    assert f"can't describe model type '{model_type}" in run.stderr
