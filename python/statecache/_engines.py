"""Reaches the parts of an engine that it doesn't hand to a plug-in, and fits in with the rest."""

import functools
import importlib
import inspect
import logging
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from ._guard import log
from ._options import Options

_Options = TypeVar("_Options", bound=Options)


def refuse(what: str, advice: str = "") -> NoReturn:
    raise ValueError(f"statecache doesn't support {what}" + (f"; {advice}" if advice else ""))


def caller_of_class(kind: type) -> Any:
    """The nearest object of that class whose method led to this call, or None."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the method first, and then each call's arguments."""
    method = getattr(owner, name)
    # vLLM reads a method's signature to decode its arguments.
    setattr(owner, name, functools.wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs)))


def has_member(owner: Any, name: str) -> bool:
    """Also for an attribute that a dataclass declares, or that a constructor sets."""
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    return inspect.isclass(owner) and name in inspect.unwrap(owner.__init__).__code__.co_names


def first_lack(package: str, names: Mapping[str, str]) -> tuple[str, str] | None:
    """A place and what it lacks. `names` has what is needed of each "module" or "module:class"."""
    for place, needed in names.items():
        module, _, class_name = place.partition(":")
        try:
            owner = importlib.import_module(f"{package}.{module}")
            owner = getattr(owner, class_name) if class_name else owner
            missing = ", ".join(name for name in needed.split() if not has_member(owner, name))
        except (ImportError, AttributeError) as error:
            missing = f"what it needs ({error})"
        if missing:
            return f"{package}.{place}", missing
    return None


def log_as_vllm_does() -> None:
    theirs = logging.getLogger("vllm")
    if theirs.handlers and not log.handlers:
        log.handlers, log.propagate = [*theirs.handlers], False
        log.setLevel(theirs.level)


def with_replica_name(options: _Options, engine: str, engine_id: str) -> _Options:
    """So that `statecache clients` and `evict --writer` tell replicas apart."""
    if options.name or os.environ.get("STATECACHE_CLIENT_NAME"):
        return options
    return replace(options, name=f"{engine}-{socket.gethostname()}-{engine_id[-8:]}")
