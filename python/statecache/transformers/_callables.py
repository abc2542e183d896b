"""Tells where a callable's code comes from, and describes values alike in every process."""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Collection, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch

from .._checksum import checksum

# What these do to a model follows from its quantization_config, which is in the identity.
QUANTIZERS = frozenset(
    {"aqlm", "auto_round", "awq", "bitsandbytes", "compressed_tensors", "eetq", "fbgemm_gpu", "gptqmodel"}
    | {"hqq", "optimum", "quark", "torchao", "vptq"}
)
# transformers, and the packages that its models are made of. unittest has the mocks.
LIBRARIES = (
    QUANTIZERS
    | {"accelerate", "huggingface_hub", "numpy", "peft", "safetensors", "statecache", "torch", "transformers"}
    | {"causal_conv1d", "einops", "fla", "flash_attn", "kernels", "mamba_ssm", "scipy", "timm"}
    | {"packaging", "torchaudio", "torchvision", "tqdm", "triton", "typing_extensions"}
    | (sys.stdlib_module_names - {"__main__", "unittest"})
)
SCALARS = (type(None), bool, int, float, str, torch.dtype)

_MAX_LAYERS = 32
_MAX_DEPTH = 6


def layers_of(value: Any) -> list[Any]:
    """A callable, and each one that it binds or wraps, from the outside in."""
    layers: list[Any] = []
    while value is not None and len(layers) < _MAX_LAYERS:
        layers.append(value)
        if isinstance(value, MethodType):
            value = value.__func__
        elif isinstance(value, functools.partial | functools.partialmethod):
            value = value.func
        elif isinstance(value, property):
            value = value.fget
        elif isinstance(value, staticmethod | classmethod):
            value = value.__func__
        else:
            value = getattr(value, "__dict__", {}).get("__wrapped__")
    return layers


def origin_of(value: Any) -> str:
    """The Python module with its code. `functools.wraps` sets `__module__`, but leaves the globals."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    if isinstance(value, type | BuiltinFunctionType):
        return value.__module__ or "builtins"
    return type(value).__module__


def package_of(value: Any) -> str:
    return origin_of(value).partition(".")[0]


def packages_outside(value: Any, packages: Collection[str]) -> set[str]:
    """The other packages that have a part in a callable."""
    return {package for layer in layers_of(value) if (package := package_of(layer)) not in packages}


def is_override(value: Any) -> bool:
    """Whether `wrap` put it on a model. Its first argument is the method that it hides."""
    return isinstance(value, functools.partial) and package_of(layers_of(value.func)[-1]) == "statecache"


def _describe_code(code: CodeType, depth: int) -> object:
    constants = [describe(constant, depth) for constant in code.co_consts]
    return [hashlib.sha256(code.co_code).hexdigest(), code.co_names, constants]


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        names += _global_names(constant) if isinstance(constant, CodeType) else ()
    return tuple(dict.fromkeys(names))


def _globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The values that it reads, and the program's other functions, which may read more."""
    for name in _global_names(function.__code__):
        value = function.__globals__.get(name)
        is_helper = isinstance(value, FunctionType) and value is not function
        is_value = value is not None and isinstance(value, (*SCALARS, torch.Tensor, tuple))
        # __name__ and __file__ say where the code lies.
        if (is_value and not name.startswith("__")) or (is_helper and packages_outside(value, LIBRARIES)):
            yield name, value


def _describe_function(function: FunctionType, depth: int) -> object:
    name = function.__code__.co_qualname
    if package_of(function) in LIBRARIES:
        return [origin_of(function), name, describe(vars(function).get("__wrapped__"), depth)]
    bound = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    bound += inspect.getclosurevars(function).nonlocals.values() if function.__closure__ else ()
    described = [describe(value, depth) for value in bound]
    described += [[key, describe(value, depth)] for key, value in _globals_of(function)]
    return [name, _describe_code(function.__code__, depth), described]


def describe(value: Any, depth: int = _MAX_DEPTH) -> object:
    """Code counts by its bytecode, and the numbers, strings and tensors that are bound to it or are its
    globals. Lists and dicts count by their type alone, since that is where hooks collect what they see."""
    if is_override(value):
        value = value.args[0]
    depth -= 1
    if isinstance(value, SCALARS):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return checksum({"": value})
    if isinstance(value, type | BuiltinFunctionType):
        return f"{origin_of(value)}.{value.__qualname__}"
    parts: list[Any] = []
    if depth < 0 or isinstance(value, torch.nn.Module):
        pass
    elif isinstance(value, FunctionType):
        return _describe_function(value, depth)
    elif isinstance(value, CodeType):
        return _describe_code(value, depth)
    elif isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial | functools.partialmethod):
        parts = [value.func, *value.args, *value.keywords.items()]
    elif isinstance(value, property | staticmethod | classmethod):
        parts = layers_of(value)[1:2]
    else:
        parts = [type(value).__call__] if callable(value) else []
        fields = getattr(value, "__dict__", {}).items()
        parts += [field for field in fields if isinstance(field[1], (*SCALARS, torch.Tensor, FunctionType))]
    return [type(value).__qualname__, *(describe(part, depth) for part in parts)]
