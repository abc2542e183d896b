"""The adapters' calls to the daemon. Whatever goes wrong in one is a miss."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from ._errors import Error

_Value = TypeVar("_Value")

_REST_S = 10.0

log = logging.getLogger("statecache")


class Guard:
    """Threads may share it."""

    def __init__(self) -> None:
        self._resting_until = 0.0
        self._last_fault: str | None = None
        self._warned: set[str] = set()

    def warn_once(self, text: str) -> None:
        """For one of a few fixed texts."""
        if text not in self._warned:
            self._warned.add(text)
            log.warning("statecache: %s", text)

    def attempt(self, call: Callable[[], _Value]) -> _Value | None:
        if time.monotonic() < self._resting_until:
            return None
        try:
            return call()
        except Error as error:
            # A daemon that has stalled would cost every request its timeouts.
            if error.code == "deadline_exceeded":
                self._resting_until = time.monotonic() + _REST_S
            if error.code != self._last_fault:
                self._last_fault = error.code
                log.warning("statecache: generating without the cache: %s", error)
            return None
