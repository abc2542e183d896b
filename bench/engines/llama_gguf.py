"""Writes GGUF files, for the llama.cpp benchmark and suite. conda-forge's llama.cpp has no converter."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf  # type: ignore[import-not-found]
import huggingface_hub
import numpy as np
import safetensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
TOOLS_TEMPLATE = """
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + '}</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

_LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def write(path: Path, architecture: str, fields: Mapping[str, Any], tensors: Mapping[str, Any]) -> Path:
    """A field that starts with a dot belongs to the architecture. The file appears only when whole."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    writer = gguf.GGUFWriter(partial, architecture)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for name, value in fields.items():
        adders[type(value)](architecture + name if name.startswith(".") else name, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(path)


def tokenizer_fields(
    tokens: Sequence[str], merges: Sequence[str], controls: range, template: str
) -> dict[str, Any]:
    """A byte-level BPE vocabulary, whose turns are those of ChatML."""
    kinds = [gguf.TokenType.CONTROL if n in controls else gguf.TokenType.NORMAL for n in range(len(tokens))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": list(merges),
        "tokenizer.ggml.bos_token_id": tokens.index("<|im_start|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template,
    }


def _download(name: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(SMOLLM2, name, revision=_REVISION))


def _smollm2_tensors(layers: int, head_size: int) -> dict[str, Any]:
    stored = dict(safetensors.deserialize(_download("model.safetensors").read_bytes()))

    def convert(name: str) -> Any:
        entry = stored[f"model.{name}.weight"]
        bf16 = np.frombuffer(entry["data"], np.uint16).reshape(entry["shape"])
        values: Any = (bf16.astype(np.uint32) << 16).view(np.float32)
        if name.endswith(("q_proj", "k_proj")):
            # llama.cpp rotates neighbouring pairs, where transformers pairs the halves of a head.
            values = (
                values.reshape(-1, 2, head_size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        return values.astype(np.float16) if values.ndim == 2 else values

    tensors = {"token_embd.weight": convert("embed_tokens"), "output_norm.weight": convert("norm")}
    for layer in range(layers):
        for ours, theirs in _LAYER_TENSORS.items():
            tensors[f"blk.{layer}.{ours}.weight"] = convert(f"layers.{layer}.{theirs}")
    return tensors


def _smollm2_tokenizer() -> dict[str, Any]:
    bpe, chat = (
        json.loads(_download(f"{name}.json").read_bytes()) for name in ("tokenizer", "tokenizer_config")
    )
    vocabulary = bpe["model"]["vocab"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["model"]["merges"]]
    controls = range(len(bpe["added_tokens"]))
    return tokenizer_fields(sorted(vocabulary, key=vocabulary.get), merges, controls, chat["chat_template"])


def smollm2() -> Path:
    """The real model in f16. It is converted once."""
    path = Path(os.environ["LLAMA_SUITE_MODELS"], f"smollm2-135m-{_REVISION[:8]}-f16.gguf")
    if path.exists():
        return path
    config = json.loads(_download("config.json").read_bytes())
    fields = _smollm2_tokenizer() | {
        ".context_length": config["max_position_embeddings"],
        ".embedding_length": config["hidden_size"],
        ".block_count": config["num_hidden_layers"],
        ".feed_forward_length": config["intermediate_size"],
        ".attention.head_count": config["num_attention_heads"],
        ".attention.head_count_kv": config["num_key_value_heads"],
        ".attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        ".rope.freq_base": float(config["rope_theta"]),
    }
    head_size = config["hidden_size"] // config["num_attention_heads"]
    path.parent.mkdir(parents=True, exist_ok=True)
    return write(path, "llama", fields, _smollm2_tensors(config["num_hidden_layers"], head_size))


def random_hybrid() -> Path:
    """Eight of Qwen3.5-0.8B's 24 layers, with random weights and SmolLM2's tokenizer. It says whole words."""
    path = Path(os.environ["LLAMA_SUITE_MODELS"], "random-hybrid-1-f16.gguf")
    if path.exists():
        return path
    width, hidden, layers, inner, state, groups, heads, kv_heads, head = (
        1024,
        3584,
        8,
        2048,
        128,
        16,
        8,
        2,
        256,
    )
    draw = np.random.default_rng(0)

    def matrix(rows: int, columns: int = width) -> Any:
        return (draw.standard_normal((rows, columns), np.float32) / columns**0.5).astype(np.float16)

    def filled(size: int, value: float = 1) -> Any:
        return np.full(size, value, np.float32)

    def mixer(layer: int) -> dict[str, Any]:
        if layer % 4 == 3:
            sizes = {"attn_q": 2 * heads * head, "attn_k": kv_heads * head, "attn_v": kv_heads * head}
            norms = {"attn_q_norm": filled(head), "attn_k_norm": filled(head)}
            return (
                {name: matrix(rows) for name, rows in sizes.items()}
                | norms
                | {"attn_output": matrix(width, heads * head)}
            )
        sizes = {"attn_qkv": 3 * inner, "attn_gate": inner, "ssm_beta": groups, "ssm_alpha": groups}
        convolution = matrix(3 * inner, 4).astype(np.float32)
        own = {"ssm_conv1d": convolution, "ssm_norm": filled(state), "ssm_out": matrix(width, inner)}
        return {name: matrix(rows) for name, rows in sizes.items()} | own

    fields = _smollm2_tokenizer()
    embeddings = matrix(len(fields["tokenizer.ggml.tokens"]))
    is_word = [re.fullmatch("Ġ[a-z]{3,}", token) is not None for token in fields["tokenizer.ggml.tokens"]]
    tensors = {"token_embd.weight": embeddings, "output_norm.weight": filled(width)}
    tensors["output.weight"] = matrix(len(embeddings)) * np.array(is_word)[:, None]
    for layer in range(layers):
        weights = mixer(layer) | {
            "ffn_gate": matrix(hidden),
            "ffn_up": matrix(hidden),
            "ffn_down": matrix(width, hidden),
        }
        weights |= {"attn_norm": filled(width), "post_attention_norm": filled(width)}
        tensors |= {f"blk.{layer}.{name}.weight": value for name, value in weights.items()}
        if "ssm_out" in weights:
            tensors |= {
                f"blk.{layer}.ssm_dt.bias": filled(groups, 0),
                f"blk.{layer}.ssm_a": filled(groups, -0.01),
            }
    fields |= {".context_length": 8192, ".embedding_length": width, ".block_count": layers}
    fields |= {".feed_forward_length": hidden, ".full_attention_interval": 4}
    fields |= {".attention.head_count": heads, ".attention.head_count_kv": kv_heads}
    fields |= {".attention.key_length": head, ".attention.value_length": head}
    fields |= {".attention.layer_norm_rms_epsilon": 1e-6}
    fields |= {".rope.dimension_count": 64, ".rope.dimension_sections": [11, 11, 10, 0]}
    fields |= {".ssm.conv_kernel": 4, ".ssm.inner_size": inner, ".ssm.state_size": state}
    fields |= {".ssm.group_count": groups, ".ssm.time_step_rank": groups}
    path.parent.mkdir(parents=True, exist_ok=True)
    return write(path, "qwen35", fields, tensors)
