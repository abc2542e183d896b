"""Everything about an engine that changes the state that it computes."""

import json
import threading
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
        "config": digest_of(
            [settings, model.disable_sliding_window, getattr(model, "quantization_config", None)]
        ),
        "dtype": dtype,
        "kernels": _kernels(config),
        "layout": digest_of(layout),
    }
    # These kinds of rope choose their frequencies by the longest length served.
    if any(f'"{kind}"' in json.dumps(settings, default=str) for kind in ("longrope", "su", "dynamic")):
        extra["max_model_len"] = str(model.max_model_len)
    if (media := model.multimodal_config) is not None:
        extra["media"] = digest_of(
            [media.mm_processor_kwargs, media.media_io_kwargs, media.video_pruning_rate]
        )
    if config.lora_config is not None:
        extra["lora_dtype"] = str(config.lora_config.lora_dtype)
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


class Adapters:
    """Digests of LoRA adapters' files. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[int, tuple[object, str | None]] = {}

    def digest(self, lora: Any) -> str | None:
        """None if it isn't certain which weights vLLM has under the adapter's id."""
        with self._lock:
            try:
                files = sorted(_directory(lora.lora_path).glob("adapter_*"))
                stamp = stamp_of_files(files)
                known = self._known.get(lora.lora_int_id)
                if known is None:
                    known = (stamp, digest_of_files(files) if files else None)
                elif known[0] != stamp:
                    known = (stamp, None)
            except (OSError, ValueError):
                known = (None, None)
            if known[1] is None and known != self._known.get(lora.lora_int_id):
                log.warning(
                    "statecache: LoRA %r isn't cached: its files have changed or can't be found",
                    lora.lora_name,
                )
            self._known[lora.lora_int_id] = known
            return known[1]
