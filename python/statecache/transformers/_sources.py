"""Tells whether a module's functions are still the ones that its source file gives it."""

import ast
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from ._callables import layers_of, origin_of, package_of


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Those that run when the module is imported."""
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _statements(child)


@functools.cache
def _bindings(module: str) -> dict[str, list[ast.AST]]:
    """The statements that set each global. It leaves out those that functions set, such as lazy kernels."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, SyntaxError, TypeError):
        return {}
    bindings: dict[str, list[ast.AST]] = {}
    for statement in _statements(tree):
        names = []
        if isinstance(statement, ast.FunctionDef):
            names = [statement.name]
        elif isinstance(statement, ast.ImportFrom):
            names = [alias.asname or alias.name for alias in statement.names]
        elif isinstance(statement, ast.Assign):
            targets = (node for target in statement.targets for node in ast.walk(target))
            names = [node.id for node in targets if isinstance(node, ast.Name)]
        for name in names:
            bindings.setdefault(name, []).append(statement)
    lazy = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    return {name: statements for name, statements in bindings.items() if name not in lazy}


def binds_arguments(value: Any) -> bool:
    return any(
        isinstance(layer, functools.partial) and (layer.args or layer.keywords) for layer in layers_of(value)
    )


def _uncompiled(value: Any) -> Any:
    return next(
        (layer for layer in layers_of(value) if not origin_of(layer).startswith("torch._dynamo.")), value
    )


def function_in(value: Any) -> Any:
    """The `kernels` package turns a function into a module, which has it in its `forward`'s closure."""
    if isinstance(value, torch.nn.Module) and package_of(forward := type(value).forward) == "kernels":
        return inspect.getclosurevars(forward).nonlocals.get("func", value)
    return value


def _may_come_from(statement: ast.AST, module: str, key: str, value: Any) -> bool:
    inner = layers_of(function_in(layers_of(value)[-1]))[-1]
    name = getattr(inner, "__name__", None)
    if isinstance(statement, ast.FunctionDef):
        if not statement.decorator_list:
            return value is inner and name == key and origin_of(inner) == module
        # Decorators put other packages' kernels in a function's place, or make it an operator.
        if package_of(inner) not in ("torch", "transformers", "builtins") or isinstance(
            inner, torch.library.CustomOpDef
        ):
            return True
        return name == key and origin_of(inner) == module and not binds_arguments(value)
    if isinstance(statement, ast.ImportFrom):
        path = "." * statement.level + (statement.module or "")
        source = sys.modules.get(importlib.util.resolve_name(path, sys.modules[module].__package__))
        original = next(alias.name for alias in statement.names if key == (alias.asname or alias.name))
        is_namesake = name == original and not origin_of(inner).startswith("transformers.models.")
        return value is getattr(source, original, None) or (is_namesake and not binds_arguments(value))
    words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(statement)}
    if binds_arguments(value):
        return "partial" in words
    return name in words or not isinstance(inner, FunctionType | BuiltinFunctionType)


class Sources:
    """Remembers the functions that it has accepted, so that any later one counts. Threads may share it."""

    def __init__(self) -> None:
        self._accepted: dict[tuple[str, str], Any] = {}

    def is_replaced(self, module: str, key: str, value: Any) -> bool:
        statements = _bindings(module).get(key)
        if not statements:
            return False
        value = _uncompiled(value)
        if (module, key) in self._accepted:
            return self._accepted[module, key] is not value
        if not any(_may_come_from(statement, module, key, value) for statement in statements):
            return True
        self._accepted[module, key] = value
        return False
