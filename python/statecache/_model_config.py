"""What a Hugging Face config says about the state that a model computes."""

import json
from collections.abc import Mapping
from typing import Any

DTYPES = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}

_IDLE_SETTINGS = ("_name_or_path", "_commit_hash", "transformers_version")


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that differ between equal copies of a model."""
    return {
        key: settings_of(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in _IDLE_SETTINGS
    }


def quantization_of(settings: Mapping[str, Any], method: str | None) -> Any:
    """The checkpoint's own, or else that of the method that the engine was told to apply."""
    return settings.get("quantization_config") or (method and {"quant_method": method})


def has_length_dependent_rope(settings: Mapping[str, Any]) -> bool:
    """These kinds choose their frequencies by the longest length served."""
    text = json.dumps(settings, default=str)
    return any(f'"{kind}"' in text for kind in ("longrope", "su", "dynamic"))
