"""The manifests and prompts of the fixtures. Together they use every field of both."""

CACHE_TYPES = ["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
DTYPES = ["f64", "f32", "f16", "bf16", "i32", "u32", "i64", "u8"]


def rows(name, role="rows", dtype="f32", shape=("prefix_tokens", 32), **fields):
    return {"name": name, "role": role, "dtype": dtype, "shape": list(shape), **fields}


def state(name, shape, **fields):
    return rows(name, "state", shape=shape, **fields)


def manifest(weights, *tensors, identity=None, **fields):
    start = {"version": 1, "label": weights, "identity": {"weights": weights} | (identity or {})}
    return start | fields | {"tensors": list(tensors)}


def prompt(length, first=100, batch=1, salt="", marks=()):
    tokens = [[first + 1000 * sequence + at for at in range(length)] for sequence in range(batch)]
    return {"tokens": tokens, "salt": salt, "marks": list(marks)}


_RULES = [
    {"match": "lm_head", "weight": "bf16", "activation": "f16"},
    {"match": "*.mlp.*", "weight": "nvfp4/g16", "activation": "fp8/token"},
    {"match": "*.attn.*", "weight": "fp8/block128x64", "activation": "fp8/g32"},
    {"match": "*.gate", "weight": "f32", "activation": "i32"},
    {"match": "*.router", "weight": "fp8/channel", "activation": "fp8/tensor"},
    {"match": "*", "weight": "mxfp4/g32", "activation": "bf16"},
]
_WHOLE_IDENTITY = {
    "engine": "engine 1.0",
    "adapter": "läßig",
    "precision": {"policy": {"tier": "nvfp4", "caps": ["w8a8_decode", "fp8_kv"], "engine": _RULES}},
    "topology": {
        axis: {"size": size, "rank": size - 1}
        for axis, size in {"tensor": 2, "pipeline": 3, "expert": 4, "context": 5}.items()
    },
    "extra": {"rope_theta": "500000", "Mode": "a b"},
}
_HEADS = ["batch", 2, "prefix_tokens", {"fixed": 4}]

MANIFESTS = {
    "plain": manifest("plain", rows("k", "key", "u8", ["prefix_tokens", 4]), block_tokens=8),
    "wide": manifest("wide", rows("k", dtype="u8", shape=["prefix_tokens", 16384]), block_tokens=64),
    "many_files": manifest("many files", rows("k", dtype="u8", shape=["prefix_tokens"]), block_tokens=1),
    "dtypes": manifest(
        "dtypes",
        *(rows(dtype, dtype=dtype, shape=[3, "prefix_tokens"]) for dtype in DTYPES),
        identity={"precision": {"policy": {}}, "topology": {"tensor": {"size": 1, "rank": 0}}},
    ),
    "packed": manifest("packed", rows("k", "key", "bf16", ["prefix_tokens", 40]), block_tokens=8),
    "cache_types": manifest(
        "cache types",
        *(rows(name, shape=["prefix_tokens", 40], store=name) for name in CACHE_TYPES),
        block_tokens=8,
    ),
    "transformed": manifest(
        "transformed",
        *(rows(name, store=name) for name in CACHE_TYPES[1:]),
        rows("own_exact", store="exact"),
        rows("own_plain", store="q8_0", transform=False),
        state("s", [2, 32], store="q8_0", transform=True),
        storage={"transform": True},
        block_tokens=32,
    ),
    "bounded": manifest(
        "bounded",
        rows("k", "key"),
        rows("v", "value", max_error=0.2),
        storage={"cache_type_k": "q5_0", "max_error": 0.01},
        block_tokens=8,
    ),
    "batched": manifest(
        "sha256:9f2c",
        rows("layers.{layer}.key", "key", "f16", _HEADS, layers=[10, 2]),
        rows("layers.{layer}.value", "value", "bf16", _HEADS, layers=2),
        rows("latent", shape=["prefix_tokens", "batch", 4]),
        identity=_WHOLE_IDENTITY,
        storage={"kv_storage": "f16", "cache_type_k": "q8_0", "cache_type_v": "q4_0"},
        batch=2,
        block_tokens=8,
    ),
    "hybrid": manifest(
        "hybrid",
        rows("full", "key", "f16", ["prefix_tokens", 4]),
        rows("near", "key", "f16", ["prefix_tokens", 4], window=4),
        rows("far", "value", "f16", ["prefix_tokens", 4], window=12),
        rows("pooled", shape=[{"prefix_tokens_div": 3}, 4]),
        state("pending", [{"prefix_tokens_rem": 3}, 4]),
        state("step", ["scalar"], dtype="i64"),
        state("late", [4], presence={"prefix_at_least": 16}),
        state("spare", [4], presence="optional"),
        block_tokens=8,
    ),
}
MARKED = prompt(20, batch=2, salt="tenant é", marks=[[2, 3, "first picture"], [6, 4, "across two blocks"]])
