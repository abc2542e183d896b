"""Everything about a model that changes the state that it computes."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from .._digests import digest_of, stamp_of_files
from .._quantization import precision_of
from ._blueprint import Blueprint
from ._bypass import Bypass
from ._fingerprint import Fingerprint, plain_tensors
from ._layout import DTYPES
from ._patches import find_patches, hook_count
from ._rope import steady_buffers
from ._sources import Sources

# Where a model came from and how it generates. The dtype is taken from the model itself.
_IDLE_SETTINGS = {
    "_name_or_path",
    "architectures",
    "base_model_name_or_path",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "inference_mode",
    "pad_token_id",
    "peft_version",
    "revision",
    "transformers_version",
    "use_cache",
}
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _settings(value) if isinstance(value, Mapping) and key != "quantization_config" else value
        for key, value in config.items()
        if key not in _IDLE_SETTINGS
    }


def _weight_files(model: Any) -> list[object]:
    """Empty for a model that wasn't loaded from files, or whose files can't be found."""
    with contextlib.suppress(OSError, ValueError):
        directory = Path(model.name_or_path)
        if not model.name_or_path or not directory.is_dir():
            revision = getattr(model.config, "_commit_hash", None)
            config = try_to_load_from_cache(model.name_or_path, "config.json", revision=revision)
            if not isinstance(config, str):
                return []
            directory = Path(config).parent
        return stamp_of_files(sorted(path for path in directory.iterdir() if path.suffix in _WEIGHT_SUFFIXES))
    return []


class _Adapters:
    """The PEFT adapters in a model: which tensors are theirs, and how they are applied now."""

    def __init__(self, model: Any) -> None:
        self.applied: dict[str, Any] = {}  # by module
        self.tensors: dict[
            str, str | None
        ] = {}  # a tensor's name, and its name in the digest if it is active
        self._configs = getattr(model, "peft_config", None) or {}
        for name, module in model.named_modules() if self._configs else ():
            if hasattr(module, "adapter_layer_names"):
                self._add(name, module)

    def _add(self, name: str, module: Any) -> None:
        active = [] if module.disable_adapters else list(module.active_adapters)
        own = dict(module.named_parameters()) | dict(module.named_buffers())
        for path in own:
            parts = path.split(".")
            if len(parts) > 1 and parts[1] in self._configs:
                place = active.index(parts[1]) if parts[1] in active else None
                renamed = ".".join([name, parts[0], str(place), *parts[2:]])
                self.tensors[f"{name}.{path}"] = None if place is None else renamed
        # Merged adapters are in the base weights already, and are taken out again while disabled.
        merged = len(getattr(module, "merged_adapters", ()))
        if active or merged:
            self.applied[name] = [merged, [getattr(module, "scaling", {}).get(adapter) for adapter in active]]
            self.applied[""] = [_settings(self._configs[adapter].to_dict()) for adapter in active]


def count_edits(model: Any) -> int:
    """Grows with each hook and each write that torch tracks, even if it is undone."""
    tensors = (*model.parameters(), *steady_buffers(model).values())
    return hook_count() + sum(tensor._version for tensor in tensors if not tensor.is_inference())


class Identity:
    """Reads a model's identity as it is now, which takes a pass over its weights. Threads may share it."""

    def __init__(self, model: Any, extra: Mapping[str, str]) -> None:
        self._model = model
        self._extra = dict(extra)
        self._origin = _weight_files(model)
        self._weights, self._adapter, self._buffers = Fingerprint(), Fingerprint(), Fingerprint()
        self._sources = Sources()
        self._blueprint: tuple[str, Blueprint] | None = None  # with the digest of its config

    def _alterations(self, config_digest: str) -> dict[str, str]:
        """Empty for a model that is as transformers built it."""
        patches = find_patches(self._model, self._sources)
        # Code can read anything, so only the caller can say what it computes.
        unnamed = next((patch for patch in patches if not patch.is_remote_code), None)
        if unnamed and not self._extra:
            raise Bypass(f"the model has {unnamed.place}; name what that computes in wrap's identity")
        known = self._blueprint
        if known is None or known[0] != config_digest:
            known = self._blueprint = (config_digest, Blueprint(self._model))
        found = {"code": patches, "modules": known[1].differences(self._model)}
        return {name: digest_of(items) for name, items in found.items() if items}

    def read(self) -> dict[str, Any]:
        model = self._model
        settings = _settings(model.config.to_dict())
        config_digest = digest_of(settings)
        alterations = self._alterations(config_digest)
        adapters = _Adapters(model)
        saved = model.state_dict(keep_vars=True)
        weights: dict[str, torch.Tensor] = {}
        adapter: dict[str, torch.Tensor] = {}
        buffers: dict[str, torch.Tensor] = {}
        for name, tensor in plain_tensors({**steady_buffers(model), **saved}.items()):
            if name not in adapters.tensors:
                # The buffers that aren't saved hold rope's frequencies, which a change of dtype can round.
                group = buffers if name not in saved and name.rpartition(".")[0] not in saved else weights
                group[name.replace(".base_layer.", ".").replace(".original_module.", ".")] = tensor
            elif active_name := adapters.tensors[name]:
                adapter[active_name] = tensor

        text = model.config.get_text_config(decoder=True)
        dtype = DTYPES.get(model.dtype, str(model.dtype))
        extra = {
            "attention": str(text._attn_implementation),
            "buffers": self._buffers.of(buffers),
            "class": type(model).__name__,
            "config": config_digest,
            "dtype": dtype,
            **alterations,
        }
        # The config's digest covers it. This is for `statecache explain`.
        if rope := getattr(text, "rope_parameters", None):
            extra["rope"] = json.dumps(rope, sort_keys=True, default=str)[:1024]
        if torch.is_autocast_enabled(model.device.type):
            extra["autocast"] = str(torch.get_autocast_dtype(model.device.type))
        identity = {
            "weights": self._weights.of(weights, self._origin),
            "engine": "transformers " + ".".join(transformers.__version__.split(".")[:2]),
            "precision": precision_of(settings.get("quantization_config"), dtype),
            "extra": extra | {f"user.{key}": value for key, value in self._extra.items()},
        }
        if adapters.applied:
            identity["adapter"] = digest_of([adapters.applied, self._adapter.of(adapter)])
        return identity
