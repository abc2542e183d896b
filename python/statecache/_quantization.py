"""A Hugging Face `quantization_config` as a manifest's ServePrecision."""

from collections.abc import Mapping
from typing import Any


def _fp8(scheme: Mapping[str, Any] | None, dtype: str) -> str | None:
    """The format of a compressed-tensors scheme, if ServePrecision has a name for it."""
    if scheme is None:
        return dtype
    if scheme.get("type") != "float":
        return None
    if scheme.get("num_bits") == 4:
        return "nvfp4/g16" if scheme.get("group_size") == 16 else "mxfp4/g32"
    strategy = scheme.get("strategy")
    if strategy == "group":
        return f"fp8/g{scheme['group_size']}"
    if strategy == "block":
        return "fp8/block{}x{}".format(*scheme["block_structure"])
    return f"fp8/{strategy}" if strategy in ("tensor", "token", "channel") else None


def _formats(method: str, config: Mapping[str, Any], dtype: str) -> tuple[str | None, str | None]:
    if method == "fp8":
        is_dynamic = config.get("activation_scheme", "dynamic") == "dynamic"
        if block := config.get("weight_block_size"):
            return "fp8/block{}x{}".format(*block), f"fp8/g{block[1]}" if is_dynamic else "fp8/tensor"
        return "fp8/tensor", "fp8/token" if is_dynamic else "fp8/tensor"
    if method == "fbgemm_fp8":
        return "fp8/channel", "fp8/token"
    if method == "mxfp4":
        return "mxfp4/g32", dtype
    if method == "compressed-tensors" and len(groups := config.get("config_groups") or {}) == 1:
        (group,) = groups.values()
        return _fp8(group.get("weights"), dtype), _fp8(group.get("input_activations"), dtype)
    return None, None


def precision_of(config: Mapping[str, Any] | None, dtype: str) -> str | dict[str, Any]:
    """`dtype` is that of the layers left unquantized, as a manifest spells it.

    Integer formats have no name in ServePrecision, so they show only as a capability. Callers put a digest of
    the whole config in the identity too.
    """
    if not config or config.get("dequantize"):
        return "declared"
    method = config.get("quant_method", "unknown")
    method = str(getattr(method, "value", method))
    dtype = "f32" if dtype == "f64" else dtype
    weight, activation = _formats(method, config, dtype)
    rules = {}
    if weight and activation:
        for module in config.get("modules_to_not_convert") or config.get("ignore") or ():
            if not module.startswith("re:"):
                rules[module] = (dtype, dtype)
        rules.setdefault("*", (weight, activation))
    engine = [{"match": match, "weight": pair[0], "activation": pair[1]} for match, pair in rules.items()]
    tier = "nvfp4" if weight and weight.startswith("nvfp4") else "declared"
    return {"policy": {"tier": tier, "caps": [method], "engine": engine}}
