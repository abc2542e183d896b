"""The adapters' calls to the daemon. Whatever goes wrong in one is a miss."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ._errors import Error

_Value = TypeVar("_Value")

_REST_S = 10.0
_OUTAGES = ("unavailable", "deadline_exceeded")

log = logging.getLogger("statecache")


class Guard:
    """Threads may share it."""

    def __init__(self, *, reports_outages: bool = True) -> None:
        """Of an engine's guards, one is enough to say when the daemon goes and returns."""
        self.is_daemon_up = True
        self._reports_outages = reports_outages
        self._lock = threading.Lock()
        self._resting_until = 0.0
        self._last_fault: str | None = None
        self._warned: set[str] = set()

    def warn_once(self, text: str, *details: object) -> None:
        """For one of a few fixed texts, with a %s for each of the details."""
        if text not in self._warned:
            self._warned.add(text)
            log.warning(f"statecache: {text}", *details)

    def attempt(self, call: Callable[[], _Value]) -> _Value | None:
        if time.monotonic() < self._resting_until:
            return None
        try:
            value = call()
        except Error as error:
            self._note_fault(error)
            return None
        with self._lock:
            if not self.is_daemon_up and self._reports_outages:
                log.info("statecache: the daemon answers again")
            self.is_daemon_up = True
        return value

    def attempt_or_log(self, call: Callable[[], _Value]) -> _Value | None:
        """For a call on which an engine waits, and that must end with a result whatever it raises."""
        try:
            return self.attempt(call)
        except Exception:
            log.exception("statecache: a lookup or a transfer failed")
            return None

    def _note_fault(self, error: Error) -> None:
        with self._lock:
            # A daemon that has stalled would cost every request its timeouts.
            if error.code == "deadline_exceeded":
                self._resting_until = time.monotonic() + _REST_S
            if error.code in _OUTAGES:
                is_news, self.is_daemon_up = self.is_daemon_up and self._reports_outages, False
            else:
                is_news, self._last_fault = error.code != self._last_fault, error.code
        if is_news:
            log.warning("statecache: generating without the cache: %s", error)
