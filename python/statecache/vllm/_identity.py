"""Everything about an engine that changes the state that it computes."""

import json
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import snapshot_download
from vllm.distributed import get_pp_group, get_tp_group

from .._digests import digest_of, digest_of_files, stamp_of_files
from .._guard import log
from .._options import Options
from .._quantization import precision_of
from ._groups import refuse

DTYPES = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}

_FILE_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral", "pt", "gguf", "bitsandbytes")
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


def _directory(name: str, revision: str | None = None, cache: str | None = None) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path
    # vLLM has fetched what it needs by now, which is seldom the whole repository.
    return Path(
        snapshot_download(
            name, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=["*config.json"]
        )
    )


def _weights(config: Any) -> str:
    model, load = config.model_config, config.load_config
    advice = 'name the weights with "weights" in kv_connector_extra_config'
    if load.load_format not in _FILE_LOADERS:
        refuse(f"--load-format {load.load_format} by itself", advice)
    try:
        place = _directory(model.model_weights or model.model, model.revision, load.download_dir)
        patterns = ["*.pt"] if load.load_format == "pt" else ["*.safetensors", "*.bin", "*.pt", "*.gguf"]
        for pattern in patterns:
            if files := [place] if place.is_file() else sorted(place.glob(pattern)):
                return digest_of_files(files)
    except (OSError, ValueError) as error:
        refuse(f"weights whose files can't be read ({error})", advice)
    refuse(f"weights that aren't files in {str(place)!r}", advice)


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


def identity_of(config: Any, options: Options, layout: object) -> dict[str, Any]:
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
    }
    # These kinds of rope choose their frequencies by the longest length served.
    if any(f'"{kind}"' in json.dumps(settings, default=str) for kind in ("longrope", "su", "dynamic")):
        extra["max_model_len"] = str(model.max_model_len)
    if (media := model.multimodal_config) is not None:
        extra["media"] = digest_of(_fields(media, _MEDIA_FIELDS))
    if config.lora_config is not None:
        extra["lora"] = digest_of(_fields(config.lora_config, _LORA_FIELDS))
    return {
        "weights": options.weights or _weights(config),
        "engine": f"vllm {vllm.__version__}",
        "precision": precision_of(quantization, dtype),
        "topology": {
            axis: {"size": group.world_size, "rank": group.rank_in_group}
            for axis, group in (("tensor", get_tp_group()), ("pipeline", get_pp_group()))
        },
        "extra": extra,
    }


def _adapter_files(lora: Any) -> list[Path]:
    return sorted(_directory(lora.lora_path).glob("adapter_*"))


class Adapters:
    """Digests of LoRA adapters' files. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._began_ns = time.time_ns()
        self._known: dict[int, tuple[object, str | None]] = {}

    def digest(self, lora: Any) -> str | None:
        """None if it isn't certain which weights vLLM has under the adapter's id."""
        with self._lock:
            try:
                files = _adapter_files(lora)
                stamp = stamp_of_files(files)
                known = self._known.get(lora.lora_int_id)
                if known is None:
                    known = (stamp, digest_of_files(files) if self._are_settled(lora, files) else None)
                elif known[0] != stamp:
                    known = (stamp, None)
            except (OSError, ValueError):
                known = (None, None)
            if known[1] is None and known != self._known.get(lora.lora_int_id):
                log.warning(
                    "statecache: LoRA %r isn't cached: its files are missing, or newer than the engine",
                    lora.lora_name,
                )
            self._known[lora.lora_int_id] = known
            return known[1]

    def has_changed(self, lora: Any) -> bool:
        """Since its digest: vLLM may read the files again under a running request. It waits for no lock."""
        if lora is None:
            return False
        stamp, digest = self._known[lora.lora_int_id]
        try:
            return digest is None or stamp != stamp_of_files(_adapter_files(lora))
        except (OSError, ValueError):
            return True

    def _are_settled(self, lora: Any, files: list[Path]) -> bool:
        """vLLM doesn't say when it read them, so newer files may have replaced what it has. A hub's snapshot
        never changes."""
        is_local = Path(lora.lora_path).expanduser().exists()
        return bool(files) and not (
            is_local and any(file.stat().st_ctime_ns > self._began_ns for file in files)
        )
