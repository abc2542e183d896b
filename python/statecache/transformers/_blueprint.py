"""Compares a model's modules with those that its config would build."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from ._callables import QUANTIZERS, SCALARS, describe, origin_of, package_of
from ._patches import MODULE_INTERNALS

_IDLE_FIELDS = MODULE_INTERNALS | {"gradient_checkpointing", "name_or_path", "padding_idx", "use_cache"}
_IDLE_FIELDS |= {"config", "generation_config", "hf_device_map"}
# Where PEFT and torch.compile keep the module that they stand in for.
_WRAPPED = ("base_layer", "original_module", "_orig_mod")
_ABSENT = object()


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return isinstance(value, SCALARS)


def _is_changed(value: Any, built: Any) -> bool:
    """Tensors and other objects that a module keeps for itself differ between any two instances."""
    if value is built or built is _ABSENT:
        return False
    if _is_setting(value):
        return not _is_setting(built) or (value != built and repr(value) != repr(built))
    if callable(value):
        return describe(value) != describe(built)
    return built is not None and (_is_setting(built) or isinstance(built, torch.nn.Parameter))


def _unwrapped(module: Any) -> Any:
    while name := next((name for name in _WRAPPED if name in module._modules), None):
        module = module._modules[name]
    return module


class Blueprint:
    """The model as its class builds it from its config, without weights. Immutable."""

    def __init__(self, model: Any) -> None:
        self._is_quantized = getattr(model.config, "quantization_config", None) is not None
        self._root = None  # for a class from elsewhere, every module counts as a difference
        if package_of(type(model)) == "transformers":
            config = copy.deepcopy(model.config)
            # Programs set this after loading, also to what no embedding would take.
            config.get_text_config(decoder=True).pad_token_id = 0
            with torch.device("meta"):
                self._root = type(model)(config)

    def differences(self, model: Any) -> list[object]:
        """Replaced modules and changed attributes, such as an activation or a norm's epsilon."""
        return list(self._compare("", model, self._root))

    def _compare(self, path: str, module: Any, built: Any) -> Iterator[object]:
        module = _unwrapped(module)
        kind = type(module)
        is_as_built = kind is type(built)
        if not is_as_built:
            if self._is_quantized and (
                package_of(kind) in QUANTIZERS or origin_of(kind).startswith("transformers.integrations.")
            ):
                return
            yield path, describe(kind)
        fields = vars(module)
        for name in sorted(fields.keys() - _IDLE_FIELDS):
            value = fields[name]
            if name.startswith("_") or callable(getattr(kind, name, None)):
                continue  # find_patches judges replaced methods
            if name == "max_seq_len_cached" and isinstance(value, torch.Tensor):
                continue  # dynamic rope's note of the last long call
            if not is_as_built or _is_changed(value, getattr(built, name, _ABSENT)):
                yield path, name, repr(value) if _is_setting(value) else describe(value)
        built_children = built._modules if built is not None else {}
        for name in dict.fromkeys([*module._modules, *built_children]):
            child, built_child = module._modules.get(name), built_children.get(name)
            if child is not None:
                yield from self._compare(f"{path}.{name}", child, built_child)
            elif built_child is not None:
                yield f"{path}.{name}", None
