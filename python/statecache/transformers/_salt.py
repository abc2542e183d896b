"""The salt of a call. It follows a context, which a new thread or a pool's worker doesn't inherit."""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Iterator

from ._bypass import Bypass

_salt: contextvars.ContextVar[str | None] = contextvars.ContextVar("salt", default=None)
_open_blocks: dict[object, threading.Thread] = {}
_started_in_a_block: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@contextlib.contextmanager
def salted(salt: str) -> Iterator[None]:
    token = _salt.set(salt)
    block, earlier_threads = object(), set(threading.enumerate())
    if salt:
        _open_blocks[block] = threading.current_thread()
    try:
        yield
    finally:
        if salt:
            _started_in_a_block.update(set(threading.enumerate()) - earlier_threads)
            del _open_blocks[block]
        _salt.reset(token)


def current_salt() -> str:
    """A call without a salt may have been handed over by a thread that has one, as streaming does."""
    if (salt := _salt.get()) is not None:
        return salt
    thread = threading.current_thread()
    if any(owner is not thread for owner in _open_blocks.copy().values()) or thread in _started_in_a_block:
        raise Bypass(
            'another thread\'s salt may be meant for the call; enter salted() on its own, with "" for none'
        )
    return ""
