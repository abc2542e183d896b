"""Finds code in a model that its config doesn't account for: hooks, patches and other packages' classes."""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ._bypass import Bypass
from ._callables import (
    LIBRARIES,
    QUANTIZERS,
    describe,
    is_override,
    layers_of,
    origin_of,
    package_of,
    packages_outside,
)
from ._layout import CACHE_CLASSES
from ._sources import Sources, binds_arguments, function_in

MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))

_REMOTE_CODE = "transformers_modules"  # where trust_remote_code puts a checkpoint's own
_FRAMEWORK = frozenset({*PreTrainedModel.__mro__, *GenerationMixin.__mro__})
# Its other methods, which tracing libraries like to patch, have no part in computing state.
_FRAMEWORK_STEPS = ("__call__", "_call_impl", "forward", "_prefill", "prepare_inputs_for_generation")
_IDLE_METHODS = frozenset(name for kind in _FRAMEWORK for name in vars(kind)) - set(_FRAMEWORK_STEPS)
_METHODS = (FunctionType, functools.partialmethod, property, staticmethod, classmethod)
_SHARED_CODE = ("torch.nn.functional", "transformers.masking_utils")
_COMPILED_GLOBALS = ("__compiled_fn_", "__resume_at_")  # torch.compile leaves them beside what it compiles
_PLACING_HOOKS = ("ModelHook", "AlignDevicesHook", "CpuOffload", "SequentialHook")
# These wrap a method without changing what it computes, or as the config says.
_WRAPPERS = ("builtins", "functools", "torch._dynamo.", "transformers.", *QUANTIZERS)


class Patch(NamedTuple):
    place: str
    description: object
    is_remote_code: bool = False


def hook_count() -> int:
    """Of all that the process has registered, so it also shows a hook that has come and gone."""
    return int(torch.utils.hooks.RemovableHandle.next_id)


def _foreign(place: str, value: Any, is_replaced: bool = False) -> Iterator[Patch]:
    """Code from outside the libraries, or theirs where it `is_replaced`."""
    if (packages := packages_outside(value, LIBRARIES)) or is_replaced:
        yield Patch(place, describe(value), packages == {_REMOTE_CODE})


def _is_inert(hook: Any) -> bool:
    """transformers' own hooks collect outputs or serve training."""
    if package_of(layers_of(hook)[-1]) == "peft":
        if getattr(hook, "__name__", "") != "make_inputs_require_grad":
            raise Bypass("the call's adapters differ between rows or tokens")
        return True
    return not packages_outside(hook, {"builtins", "functools", "transformers", *QUANTIZERS})


def _hooks(place: str, *registries: dict[int, Any]) -> Iterator[Patch]:
    for when, hooks in zip(("pre-hook", "hook"), registries, strict=True):
        for hook in list(hooks.values()):
            if not _is_inert(hook):
                yield Patch(f"a forward {when} on {place}", describe(hook))


def _accelerate_hooks(place: str, hook: Any) -> Iterator[Patch]:
    kind = type(hook)
    is_placing = origin_of(kind) == "accelerate.hooks" and kind.__name__ in _PLACING_HOOKS
    if not is_placing or any(map(callable, vars(hook).values())):
        yield Patch(f"a {kind.__name__} on {place}", describe((hook, hook.pre_forward, hook.post_forward)))
    for part in getattr(hook, "hooks", ()):
        yield from _accelerate_hooks(place, part)


def _is_own_method(module: torch.nn.Module, name: str, value: Any) -> bool:
    """Whether an instance's attribute comes down to the method that it hides."""
    for layer in layers_of(value):
        if isinstance(layer, functools.partial):
            if origin_of(layer.func) == "accelerate.hooks":
                return layer.args == (module,) and _is_own_method(module, name, module._old_forward)
            return is_override(layer) and _is_own_method(module, name, layer.args[0])
        if isinstance(layer, MethodType):
            if layer.__self__ is not module:
                return False
            if layer.__func__ is getattr(type(module), name):
                return True
        elif not origin_of(layer).startswith(_WRAPPERS):
            return False
    return package_of(layers_of(value)[-1]) in {"transformers", *QUANTIZERS} and not _is_method(value)


def _is_method(value: Any) -> bool:
    """Whether it was written in a class, and so may have been borrowed from another."""
    code = getattr(layers_of(value)[-1], "__code__", None)
    return code is not None and "." in code.co_qualname.rpartition("<locals>.")[2]


def _of_module(place: str, module: torch.nn.Module) -> Iterator[Patch]:
    yield from _hooks(place, module._forward_pre_hooks, module._forward_hooks)
    if isinstance(module, torch._dynamo.OptimizedModule):
        return
    fields = vars(module)
    if "_hf_hook" in fields:
        yield from _accelerate_hooks(place, fields["_hf_hook"])
    for name in sorted(fields.keys() - MODULE_INTERNALS - _IDLE_METHODS):
        value = fields[name]
        if not callable(value):
            continue
        if isinstance(getattr(type(module), name, None), FunctionType):
            if not _is_own_method(module, name, value):
                description = describe((value, fields.get("_old_forward")))
                yield Patch(f"a replaced {name} on {place}", description)
        elif isinstance(value, FunctionType | functools.partial):
            yield from _foreign(f"a function as {name} of {place}", value)


def _is_borrowed(kind: type, method: Any) -> bool:
    if not _is_method(method):
        return False
    owner = layers_of(method)[-1].__code__.co_qualname.rpartition(".")[0]
    return all(owner != base.__qualname__ for base in kind.__mro__)


def _of_class(kind: type) -> Iterator[Patch]:
    if (package := package_of(kind)) not in LIBRARIES:
        yield Patch(f"a module of the class {kind.__qualname__}", None, package == _REMOTE_CODE)
    for name, value in list(vars(kind).items()):
        if kind in _FRAMEWORK and name not in _FRAMEWORK_STEPS:
            continue
        place = f"a replaced {kind.__qualname__}.{name}"
        if name == "forward" and (isinstance(value, functools.partialmethod) or _is_borrowed(kind, value)):
            yield Patch(place, describe(value))
        elif isinstance(value, _METHODS) or (callable(value) and not isinstance(value, type)):
            yield from _foreign(place, value)


def _of_globals(name: str, sources: Sources) -> Iterator[Patch]:
    for key, value in list(vars(sys.modules[name]).items()):
        if callable(value) and not isinstance(value, type) and not key.startswith(_COMPILED_GLOBALS):
            is_replaced = sources.is_replaced(name, key, value)
            yield from _foreign(
                f"a replaced {name}.{key}", function_in(value) if is_replaced else value, is_replaced
            )


def _is_other_attention(implementation: str, attention: Any) -> bool:
    family = implementation.partition("_")[0]
    if family not in ("sdpa", "flash", "flex"):
        return False  # the name says nothing of the function, as with the Hub's kernels
    name = getattr(layers_of(attention)[-1], "__name__", None)
    return name != f"{family}_attention_forward" or binds_arguments(attention)


def _of_process() -> Iterator[Patch]:
    registries = torch.nn.modules.module
    yield from _hooks("all modules", registries._global_forward_pre_hooks, registries._global_forward_hooks)
    for mode in [*torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]:
        yield from _foreign(f"the torch mode {type(mode).__qualname__}", mode)


def find_patches(model: Any, sources: Sources) -> list[Patch]:
    """In an order that is the same in every process."""
    patches = list(_of_process())
    kinds: dict[type, None] = {}
    for name, module in model.named_modules():
        kinds[type(module)] = None
        patches += _of_module(name or "the model", module)
    for kind in dict.fromkeys(base for leaf in (*kinds, *CACHE_CLASSES) for base in leaf.__mro__[:-1]):
        patches += _of_class(kind)

    # A program's own globals are too many to judge, and its `identity` answers for them.
    files = [origin_of(kind) for kind in kinds if package_of(kind) in ("transformers", _REMOTE_CODE)]
    implementation = model.config.get_text_config(decoder=True)._attn_implementation
    if attention := ALL_ATTENTION_FUNCTIONS.get(implementation):
        is_replaced = _is_other_attention(implementation, attention)
        patches += _foreign(f"a replaced {implementation} attention", attention, is_replaced)
        files += [origin_of(attention)] if package_of(attention) == "transformers" else []
    for name in dict.fromkeys([*files, *_SHARED_CODE]):
        patches += _of_globals(name, sources)
    return patches
