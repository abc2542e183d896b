"""Tiny random models with one token for each byte. They write lower-case letters, and remember far back."""

import string

import gguf
import llama_gguf
import numpy as np

FAMILIES = ("dense", "window", "recurrent", "hybrid", "mrope")
WINDOW = 32
WIDTH = 64
HEAD = 32
TOKENS = [gguf.vocab.bytes_to_unicode()[byte] for byte in range(256)]
TOKENS += ["<|im_start|>", "<|im_end|>", "~~", "<tool_call>"]
END_OF_TURN = TOKENS.index("<|im_end|>")
TOOL_CALL = TOKENS.index("<tool_call>")
# Opens a reply as reasoning models' templates do, with text that finished turns lack.
THINKING_TEMPLATE = llama_gguf.TOOLS_TEMPLATE.replace(
    "assistant\\n' }}{% endif", "assistant\\n<think>\\n' }}{% endif"
)
INFILL_MARKS = ("pre", "suf", "mid", "rep", "sep")


class _Weights:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def matrix(self, rows, columns=WIDTH, gain=1.0):
        return self.random.normal(0, gain / columns**0.5, (rows, columns))

    def feed_forward(self):
        return {name: self.matrix(WIDTH) for name in ("ffn_gate", "ffn_up", "ffn_down")}

    def attention(self, query_rows=WIDTH):
        rows = {"attn_q": query_rows, "attn_k": WIDTH, "attn_v": WIDTH}
        return {name: self.matrix(n, gain=1.2) for name, n in rows.items()} | {
            "attn_output": self.matrix(WIDTH, gain=2)
        }


def _norms(*names, size=WIDTH):
    return {name: np.ones(size) for name in names}


_HEAD_NORMS = _norms("attn_q_norm", "attn_k_norm", size=HEAD)


def _dense(weights):
    return "llama", {}, [weights.attention() | weights.feed_forward() | _norms("ffn_norm") for _ in range(2)]


def _window(weights):
    norms = _norms("ffn_norm", "post_attention_norm", "post_ffw_norm") | _HEAD_NORMS
    fields = {".attention.sliding_window": WINDOW, ".attention.sliding_window_pattern": 2}
    return "gemma3", fields, [weights.attention() | weights.feed_forward() | norms for _ in range(3)]


def _recurrent(weights):
    inner, state, rank = 2 * WIDTH, 16, 4
    fields = {".ssm.conv_kernel": 4, ".ssm.inner_size": inner, ".ssm.state_size": state}
    fields |= {".ssm.time_step_rank": rank, ".attention.head_count": 0, ".attention.head_count_kv": 0}

    def layer():
        return {
            "ssm_in": weights.matrix(2 * inner),
            "ssm_conv1d": weights.matrix(inner, 4),
            "ssm_conv1d.bias": np.zeros(inner),
            "ssm_x": weights.matrix(rank + 2 * state, inner),
            "ssm_dt": weights.matrix(inner, rank),
            "ssm_dt.bias": np.full(inner, -2.0),
            "ssm_a.": -weights.random.uniform(0.001, 0.02, (inner, state)),  # forgets slowly
            "ssm_d.": np.ones(inner),
            "ssm_out": weights.matrix(WIDTH, inner),
        }

    return "mamba", fields, [layer(), layer()]


def _hybrid(weights):
    def convolution():
        return {
            "shortconv.conv": weights.matrix(WIDTH, 3),
            "shortconv.in_proj": weights.matrix(3 * WIDTH),
            "shortconv.out_proj": weights.matrix(WIDTH),
        }

    mixers = [convolution(), weights.attention() | _HEAD_NORMS, convolution()]
    fields = {".shortconv.l_cache": 3, ".attention.head_count_kv": [0, 2, 0]}
    return "lfm2", fields, [mixer | weights.feed_forward() | _norms("ffn_norm") for mixer in mixers]


def _mrope(weights):
    fields = {".ssm.conv_kernel": 4, ".ssm.inner_size": WIDTH, ".ssm.state_size": HEAD, ".ssm.group_count": 2}
    fields |= {".ssm.time_step_rank": 2, ".full_attention_interval": 2}
    fields |= {".rope.dimension_sections": [6, 5, 5, 0]}
    delta = {
        "attn_qkv": weights.matrix(3 * WIDTH),
        "attn_gate": weights.matrix(WIDTH),
        "ssm_conv1d": weights.matrix(3 * WIDTH, 4),
        "ssm_dt.bias": np.zeros(2),
        "ssm_a.": np.full(2, -0.005),
        "ssm_beta": weights.matrix(2),
        "ssm_alpha": weights.matrix(2),
        "ssm_norm": np.ones(HEAD),
        "ssm_out": weights.matrix(WIDTH),
    }
    mixers = [delta, weights.attention(2 * WIDTH) | _HEAD_NORMS]
    return (
        "qwen35",
        fields,
        [mixer | weights.feed_forward() | _norms("post_attention_norm") for mixer in mixers],
    )


def _full_name(name):
    """A name that ends with a dot takes no suffix."""
    return name.rstrip(".") if name.endswith((".", ".bias")) else f"{name}.weight"


def write(path, family, seed=0, template=llama_gguf.TOOLS_TEMPLATE, infill_marks=()):
    weights = _Weights(seed)
    makers = dict(zip(FAMILIES, (_dense, _window, _recurrent, _hybrid, _mrope), strict=True))
    architecture, own_fields, layers = makers[family](weights)
    fields = llama_gguf.tokenizer_fields(TOKENS, ["~ ~"], range(256, 258), template) | {
        ".context_length": 1 << 17,
        ".embedding_length": WIDTH,
        ".block_count": len(layers),
        ".feed_forward_length": WIDTH,
        ".attention.head_count": WIDTH // HEAD,
        ".attention.head_count_kv": WIDTH // HEAD,
        ".attention.layer_norm_rms_epsilon": 1e-5,
    }
    fields |= {f"tokenizer.ggml.fim_{mark}_token_id": 16 + n for n, mark in enumerate(infill_marks)}
    output = weights.matrix(len(TOKENS), gain=2)
    output[[token not in string.ascii_lowercase for token in TOKENS]] = 0
    tensors = {
        "token_embd": weights.matrix(len(TOKENS), gain=1 if family == "window" else 8),
        "output": output,
    }
    tensors |= _norms("token_embd_norm" if family == "hybrid" else "output_norm")
    for number, layer in enumerate(layers):
        tensors |= {f"blk.{number}.{name}": value for name, value in (layer | _norms("attn_norm")).items()}
    tensors = {_full_name(name): value.astype(np.float32) for name, value in tensors.items()}
    return llama_gguf.write(path, architecture, fields | own_fields, tensors)


def set_embedding(path, token, value):
    tensor = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "token_embd.weight")
    tensor.data[token] = value
    tensor.data.flush()


def write_lora(path, seed=0):
    """An adapter for the dense model, which changes its keys and values."""
    weights, rank, tensors = _Weights(seed), 8, {}
    for name in ("blk.0.attn_k", "blk.0.attn_v", "blk.1.attn_v"):
        tensors[f"{name}.weight.lora_a"] = weights.matrix(rank).astype(np.float32)
        tensors[f"{name}.weight.lora_b"] = weights.matrix(WIDTH, rank).astype(np.float32)
    fields = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(rank)}
    return llama_gguf.write(path, "llama", fields, tensors)


def write_projector(path):
    """Turns an image into four embeddings, as Gemma 3's does into more."""
    weights, patch, side = _Weights(0), 4, 32
    fields = {"clip.projector_type": "gemma3", "clip.has_vision_encoder": True, "clip.use_gelu": True}
    sizes = {
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "projection_dim": WIDTH,
        "block_count": 1,
    }
    sizes |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6, "image_size": side}
    sizes |= {"patch_size": patch, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    layer = {
        name: weights.matrix(WIDTH)
        for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
    }
    tensors = {f"v.blk.0.{name}": value for name, value in (layer | _norms("ln1", "ln2")).items()}
    tensors |= _norms("v.post_ln", "mm.soft_emb_norm") | {
        "v.patch_embd": weights.matrix(WIDTH, 3 * patch**2).reshape(WIDTH, 3, patch, patch),
        "v.position_embd": weights.matrix((side // patch) ** 2),
        "mm.input_projection": weights.matrix(WIDTH),
    }
    tensors = {_full_name(name): value.astype(np.float32) for name, value in tensors.items()}
    return llama_gguf.write(path, "clip", fields | {f"clip.vision.{k}": v for k, v in sizes.items()}, tensors)
