"""The adapter's calls to the daemon. Whatever goes wrong in one is a miss."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

import statecache

_Value = TypeVar("_Value")

_REST_S = 10.0

log = logging.getLogger("statecache")


class Store:
    """Threads may share it."""

    def __init__(self, client: statecache.Client, timeout: float, max_queued_bytes: int) -> None:
        self.client = client
        self.timeout = timeout
        self.queue = statecache.CaptureQueue(client, max_bytes=max_queued_bytes)
        self._resting_until = 0.0
        self._last_fault: str | None = None

    def attempt(self, call: Callable[[], _Value]) -> _Value | None:
        if time.monotonic() < self._resting_until:
            return None
        try:
            return call()
        except statecache.Error as error:
            # A daemon that has stalled would cost every request its timeouts.
            if error.code == "deadline_exceeded":
                self._resting_until = time.monotonic() + _REST_S
            if error.code != self._last_fault:
                self._last_fault = error.code
                log.warning("statecache: generating without the cache: %s", error)
            return None
