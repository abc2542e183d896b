"""Looks requests up on other threads, so that vLLM's scheduler never waits for the daemon."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import statecache

from .._guard import Guard, log
from .._options import Options
from ._messages import Prefix

_THREADS = 4
_LEASE_S = 120.0


def _release(future: Future[statecache.Hit | None]) -> None:
    if not future.cancelled() and (hit := future.result()) is not None:
        hit.release()


class Lookup:
    """One request's, for the scheduler's thread."""

    def __init__(self, future: Future[statecache.Hit | None], timeout: float) -> None:
        self._future = future
        self._began = time.monotonic()
        self._timeout = timeout

    @property
    def hit(self) -> statecache.Hit | None:
        return self._future.result() if self._future.done() else None

    @property
    def is_awaited(self) -> bool:
        return not self._future.done() and time.monotonic() < self._began + self._timeout

    @property
    def is_stale(self) -> bool:
        """Its lease may end before a load does."""
        return time.monotonic() > self._began + _LEASE_S / 2

    def release(self) -> None:
        """Ends the lease now, or when the daemon has answered."""
        self._future.add_done_callback(_release)


class Lookups:
    def __init__(self, options: Options, align: int) -> None:
        self.manifests: list[statecache.Manifest] = []  # one for each rank
        self._options = options
        self._align = align
        self._client = options.client()
        self._guard = Guard()
        self._threads = ThreadPoolExecutor(_THREADS, "statecache-lookup")

    def start(self, prefix: Prefix) -> Lookup:
        return Lookup(self._threads.submit(self._find, prefix), self._options.lookup_timeout)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _find(self, prefix: Prefix) -> statecache.Hit | None:
        try:
            prompt = prefix.prompt(self._align)
            return self._guard.attempt(
                lambda: self._client.lookup(self.manifests, prompt, align=self._align, lease=_LEASE_S)
            )
        except Exception:
            log.exception("statecache: a lookup failed")
            return None
