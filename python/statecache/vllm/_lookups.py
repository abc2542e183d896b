"""Looks requests up on other threads, so that vLLM's scheduler never waits for the daemon."""

import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

import statecache

from .._digests import digest_of
from .._guard import Guard, log
from .._options import Options
from ._identity import Adapters
from ._messages import Prefix

_THREADS = 4
_LEASE_S = 120.0


def prefix_of(request: Any, tokens: int, salt: str) -> Prefix:
    media = tuple(
        (item.mm_position.offset, item.mm_position.length, item.identifier)
        for item in request.mm_features or ()
    )
    return Prefix(np.array(request.all_token_ids[:tokens], np.uint32), media, salt)


@dataclass(frozen=True)
class Found:
    salt: str | None = None  # None: the request isn't cached
    hit: statecache.Hit | None = None


def _release(future: Future[Found]) -> None:
    if not future.cancelled() and (hit := future.result().hit) is not None:
        hit.release()


class Lookup:
    """One request's, for the scheduler's thread."""

    def __init__(self, future: Future[Found], timeout: float) -> None:
        self._future = future
        self._began = time.monotonic()
        self._timeout = timeout

    @property
    def found(self) -> Found:
        return self._future.result() if self._future.done() else Found()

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
        self.adapters = Adapters()
        self._epoch = ""
        self._threads = ThreadPoolExecutor(_THREADS, "statecache-lookup")

    def start(self, request: Any, *, wants_hit: bool) -> Lookup:
        # The last token is always computed, for its logits.
        prefix = prefix_of(request, request.num_tokens - 1 if wants_hit else 0, "")
        future = self._threads.submit(
            self._find, prefix, request.cache_salt, request.lora_request, self._epoch
        )
        return Lookup(future, self._options.lookup_timeout)

    def forget_all(self) -> None:
        """Puts all that was stored so far out of this engine's reach."""
        self._epoch = secrets.token_hex(16)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _find(self, prefix: Prefix, cache_salt: str | None, lora: Any, epoch: str) -> Found:
        try:
            adapter = "" if lora is None else self.adapters.digest(lora)
            if adapter is None:
                return Found()
            parts = [cache_salt or "", adapter, epoch]
            salt = digest_of(parts) if any(parts) else ""
            prompt = Prefix(prefix.tokens, prefix.media, salt).prompt(self._align)
            if len(prompt) == 0:
                return Found(salt)
            return Found(
                salt,
                self._guard.attempt(
                    lambda: self._client.lookup(self.manifests, prompt, align=self._align, lease=_LEASE_S)
                ),
            )
        except Exception:
            log.exception("statecache: a lookup failed")
            return Found()
