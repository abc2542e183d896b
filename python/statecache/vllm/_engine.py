"""Reaches the parts of an engine that vLLM doesn't hand to a plug-in."""

import functools
import inspect
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._guard import log
from ._options import EngineOptions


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


def log_as_vllm_does() -> None:
    theirs = logging.getLogger("vllm")
    if theirs.handlers and not log.handlers:
        log.handlers, log.propagate = [*theirs.handlers], False
        log.setLevel(theirs.level)


def with_replica_name(options: EngineOptions, engine_id: str) -> EngineOptions:
    """So that `statecache clients` and `evict --writer` tell replicas apart."""
    if options.name or os.environ.get("STATECACHE_CLIENT_NAME"):
        return options
    return replace(options, name=f"vllm-{socket.gethostname()}-{engine_id[-8:]}")
