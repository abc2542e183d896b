"""Everything about an engine that changes the state that it computes."""

import json
from collections.abc import Mapping
from typing import Any

import vllm
from vllm.distributed import get_pp_group, get_tp_group
from vllm.platforms import current_platform

from .._digests import digest_of
from .._quantization import precision_of

DTYPES = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}

_IDLE_SETTINGS = ("_name_or_path", "_commit_hash", "transformers_version")
_MODEL_FIELDS = ("disable_sliding_window", "quantization_config", "code_revision", "model_class_overrides")
_MEDIA_FIELDS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
    "mm_encoder_fp8_scale_path",
)
_LORA_FIELDS = (
    "lora_dtype",
    "target_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _settings(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in _IDLE_SETTINGS
    }


def _fields(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def _kernels(config: Any) -> str:
    """A page's inside is its attention kernel's affair. On a CPU it depends on the instruction set."""
    layers = config.compilation_config.static_forward_context.values()
    kernels = {
        f"{layer.get_attn_backend().get_name()} {getattr(layer, 'isa', '')}".strip()
        for layer in layers
        if hasattr(layer, "get_attn_backend")
    }
    return ", ".join(sorted(kernels))


def identity_of(config: Any, weights: str, layout: object) -> dict[str, Any]:
    """For a worker whose model is loaded. `layout` describes its pages."""
    model = config.model_config
    settings = _settings(model.hf_config.to_dict())
    dtype = DTYPES.get(str(model.dtype), str(model.dtype))
    quantization = settings.get("quantization_config") or (
        model.quantization and {"quant_method": model.quantization}
    )
    extra = {
        "cache_dtype": config.cache_config.cache_dtype,
        "class": f"{model.architecture} {model.model_impl}",
        "config": digest_of([settings, _fields(model, _MODEL_FIELDS)]),
        "dtype": dtype,
        "kernels": _kernels(config),
        "layout": digest_of(layout),
        # Kernels of different platforms have the same names, and "fp8" is not the same type on all.
        "platform": f"{current_platform.device_name} {current_platform.fp8_dtype()}",
    }
    # These kinds of rope choose their frequencies by the longest length served.
    if any(f'"{kind}"' in json.dumps(settings, default=str) for kind in ("longrope", "su", "dynamic")):
        extra["max_model_len"] = str(model.max_model_len)
    if (media := model.multimodal_config) is not None:
        extra["media"] = digest_of(_fields(media, _MEDIA_FIELDS))
    if config.lora_config is not None:
        extra["lora"] = digest_of(_fields(config.lora_config, _LORA_FIELDS))
    return {
        "weights": weights,
        "engine": f"vllm {vllm.__version__}",
        "precision": precision_of(quantization, dtype),
        "topology": {
            axis: {"size": group.world_size, "rank": group.rank_in_group}
            for axis, group in (("tensor", get_tp_group()), ("pipeline", get_pp_group()))
        },
        "extra": extra,
    }
