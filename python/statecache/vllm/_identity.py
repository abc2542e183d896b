"""Everything about an engine that changes the state that it computes."""

from typing import Any

import vllm
from vllm.platforms import current_platform

from .._digests import digest_of
from .._engines import refuse
from .._model_config import DTYPES, quantization_of, settings_of
from .._quantization import precision_of
from ._rope import rope_of
from ._weights import digest_of_weights, models_of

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
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
)
_CACHE_FIELDS = (
    "kv_cache_dtype_skip_layers",
    "sliding_window_cache_dtype",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
)


def _fields(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(config, name, None) for name in names}  # an older release lacks some


def kernels_of(config: Any) -> str:
    """A page's inside is its attention kernel's affair. On a CPU it depends on the instruction set."""
    layers = config.compilation_config.static_forward_context.values()
    kernels = {
        f"{layer.get_attn_backend().get_name()} {getattr(layer, 'isa', '')}".strip()
        for layer in layers
        if hasattr(layer, "get_attn_backend")
    }
    return ", ".join(sorted(kernels))


def _draft(config: Any, weights: str | None) -> str | None:
    """A draft model's rows are stored beside the model's. None if it isn't certain which weights it has."""
    drafts = config.speculative_config
    draft = drafts and drafts.draft_model_config
    if not draft or draft is drafts.target_model_config:  # as for n-grams
        return ""
    digest = weights or digest_of_weights(config, draft)
    return digest and digest_of(
        [digest, drafts.method, settings_of(draft.hf_config.to_dict()), draft.quantization]
    )


def identity_of(config: Any, worker: Any, weights: str | None) -> dict[str, Any] | None:
    """What all ranks have in common, for a worker of vLLM whose model is loaded.

    `weights` is the user's name for them. None if it isn't certain which weights vLLM read, or if a prefix
    doesn't determine its state.
    """
    layers = config.compilation_config.static_forward_context.values()
    if any("PrefixLM" in type(layer).__name__ for layer in layers):
        refuse("attention that isn't causal")
    draft, weights = _draft(config, weights), weights or digest_of_weights(config, config.model_config)
    model = config.model_config
    settings = settings_of(model.hf_config.to_dict())
    rope = rope_of([] if worker is None else models_of(worker), settings, model.max_model_len)
    if weights is None or draft is None or rope is None:
        return None
    dtype = DTYPES.get(str(model.dtype), str(model.dtype))
    extra = {
        "cache_dtype": config.cache_config.cache_dtype,
        "cache": digest_of(_fields(config.cache_config, _CACHE_FIELDS)),
        "class": f"{model.architecture} {model.model_impl}",
        "config": digest_of([settings, _fields(model, _MODEL_FIELDS)]),
        "dtype": dtype,
        # Kernels of different platforms have the same names, and "fp8" is not the same type on all.
        "platform": f"{current_platform.device_name} {current_platform.fp8_dtype()}",
        **rope,
    }
    if (indexer := config.attention_config.indexer_kv_dtype) != "auto":
        extra["indexer_dtype"] = indexer
    if (media := model.multimodal_config) is not None:
        extra["media"] = digest_of(_fields(media, _MEDIA_FIELDS))
    if draft:
        extra["draft"] = draft
    if config.lora_config is not None:
        extra["lora"] = digest_of(_fields(config.lora_config, _LORA_FIELDS))
    return {
        "weights": weights,
        "engine": f"vllm {vllm.__version__}",
        "precision": precision_of(quantization_of(settings, model.quantization), dtype),
        "extra": extra,
    }
