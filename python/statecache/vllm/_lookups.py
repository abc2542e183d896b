"""Looks requests up on other threads, so that a slow daemon never holds up vLLM's scheduler."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import statecache

from .._guard import Guard
from .._options import Options
from ._messages import Prefix

_THREADS = 4
_LEASE_S = 120.0
# Most answers come within this. To wait that long costs a request less than to miss a step of the engine.
_QUICK_ANSWER_S = 0.005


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
        return self._future.result() if self._future.done() and not self._future.cancelled() else None

    def is_awaited(self, since: float) -> bool:
        """It first gives a new lookup a moment, which all share that are asked about `since` one time."""
        wait([self._future], max(0, min(self._began, since) + _QUICK_ANSWER_S - time.monotonic()))
        return not self._future.done() and time.monotonic() < self._began + self._timeout

    @property
    def is_stale(self) -> bool:
        """Its lease may end before a load does."""
        return time.monotonic() > self._began + _LEASE_S / 2

    def release(self) -> None:
        """Ends the lease now, or when the daemon has answered."""
        self._future.cancel()
        self._future.add_done_callback(_release)


class Lookups:
    """For the scheduler's thread. The workers report their manifests when they are asked, since a
    MultiConnector gives its start-up handshake to only one of its connectors."""

    def __init__(self, client: statecache.Client, options: Options, align: int, ranks: int) -> None:
        self.is_off = False  # a rank can't be sure of its weights
        self.is_lossy = False
        self._options = options
        self._align = align
        self._ranks = ranks
        self._by_rank: dict[tuple[int, int], list[str] | None] = {}
        self.manifests: list[statecache.Manifest] = []
        self._has_heard_all = threading.Event()
        self._client = client
        self._guard = Guard()
        self._threads = ThreadPoolExecutor(_THREADS, "statecache-lookup")

    @property
    def wants_manifests(self) -> bool:
        return not self._has_heard_all.is_set()

    @property
    def is_daemon_up(self) -> bool:
        return self._guard.is_daemon_up

    def add_manifests(self, by_rank: Mapping[tuple[int, int], list[str] | None]) -> None:
        if not by_rank or not self.wants_manifests:
            return
        self._by_rank |= by_rank
        if len(self._by_rank) == self._ranks:
            self.is_off = None in self._by_rank.values()
            texts = (text for rank in sorted(self._by_rank) for text in self._by_rank[rank] or ())
            self.manifests = [] if self.is_off else [*map(statecache.Manifest, texts)]
            self.is_lossy = any(
                tensor.store is not None for each in self.manifests for tensor in each.tensors
            )
            self._has_heard_all.set()

    def start(self, prefix: Prefix, request: int) -> Lookup:
        return Lookup(self._threads.submit(self._find, prefix, request), self._options.lookup_timeout)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _find(self, prefix: Prefix, request: int) -> statecache.Hit | None:
        if not self._has_heard_all.wait(self._options.lookup_timeout) or self.is_off:
            return None
        return self._guard.attempt_or_log(
            lambda: self._client.lookup(
                self.manifests,
                prefix.prompt(),
                max_tokens=len(prefix.tokens) - 1,  # the last token is always computed, for its logits
                align=self._align,
                lease=_LEASE_S,
                request=request,
            )
        )
