"""Writes GGUF files, for the llama.cpp benchmark and suite. conda-forge's llama.cpp has no converter."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf  # type: ignore[import-not-found]
import huggingface_hub
import numpy as np
import safetensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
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


def smollm2() -> Path:
    """The real model in f16. It is converted once."""
    path = Path(os.environ["LLAMA_SUITE_MODELS"], f"smollm2-135m-{_REVISION[:8]}-f16.gguf")
    if path.exists():
        return path
    config, bpe, chat = (
        json.loads(_download(f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    vocabulary = bpe["model"]["vocab"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["model"]["merges"]]
    controls = range(len(bpe["added_tokens"]))
    fields = tokenizer_fields(sorted(vocabulary, key=vocabulary.get), merges, controls, chat["chat_template"])
    fields |= {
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
