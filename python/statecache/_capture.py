"""Stores what an engine computes for a request, behind the engine."""

import atexit
import logging
import time
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from . import _checks, _native
from ._capture_shape import CaptureRequestShape, request_fields
from ._client import Client
from ._exclusive import ClosedOnExit, Exclusive
from ._manifest import Manifest, native_manifest
from ._prompt import PromptLike, prompt_fields
from ._views import Tensors, bind_sources, fields_of

FINAL_DRAIN_SECONDS = 10.0


@dataclass(frozen=True)
class CaptureStats:
    """A queue's counters."""

    admitted: int
    refused: int  # by the daemon, or because it gave no answer
    stored_puts: int
    dropped_puts: int  # the queue was full
    failed_puts: int
    queued_puts: int  # now, the running one included
    held_bytes: int  # now
    last_error: str  # of a refusal, a drop or a failure


class Capture(ClosedOnExit):
    """One request. Closing it discards what wasn't committed."""

    def __init__(self, native: _native.Capture, manifest: Manifest, queue: "CaptureQueue") -> None:
        self._native = Exclusive(native, "capture")
        self._manifest = manifest
        self._queue = queue  # it may yet get a put from here, so it must stay on the list of those to drain

    def step(self, tokens: int, tensors: Tensors) -> None:
        """Checks and copies the arrays as they stand with `tokens` computed. They are free on return.

        Every tensor with rows needs an array that ends with the last of them, and has at least those that are
        new. The state tensors come together or not at all. A step that fails its check changes nothing.
        """
        views = bind_sources(self._manifest, tensors)
        with self._native.use() as native:
            native.step(_checks.count("tokens", tokens), fields_of(views))

    def commit(self, prompt: PromptLike) -> bool:
        """Queues a put of the tokens that are final, and discards later rows. False if it was dropped.

        The put has a checkpoint if the latest step gave state at this length.
        """
        fields = prompt_fields(prompt)
        with self._native.use() as native:
            return native.commit(fields)

    def close(self) -> None:
        """Frees the copies. Puts that are queued go on."""
        self._native.close()


class CaptureQueue:
    """Runs the puts of captures in order on a thread of its own. When it is full, it drops and counts them.

    `max_bytes` bounds the copies in open captures and queued puts together. When the interpreter exits, all
    queues together get 10 seconds to finish.
    """

    def __init__(self, client: Client, *, max_bytes: int = 4 << 30, max_puts: int = 256) -> None:
        self._native = _native.CaptureQueue.make(
            _checks.instance("client", client, Client)._native,
            _checks.count("max_bytes", max_bytes),
            _checks.count("max_puts", max_puts, _checks.MAX_UINT32),
        )
        for native, entry in _queues.copy().items():
            if entry.owner() is None and _stats(native).queued_puts == 0:
                _queues.pop(native, None)
        _queues[self._native] = _Entry(weakref.ref(self), client.address)

    def open(
        self,
        manifest: Manifest,
        request: CaptureRequestShape,
        *,
        stored_tokens: int = 0,
        time_to_live: float | None = None,
        timeout: float | None = None,
    ) -> Capture:
        """Asks the daemon to admit a request. One that it won't take raises `Error` with the code "refused".

        `stored_tokens` is the prefix that the store has, such as a hit's. Its rows are never copied or put.
        `time_to_live` is as for `Client.put`.
        """
        native = self._native.open(
            native_manifest(manifest),
            request_fields(request),
            _checks.count("stored_tokens", stored_tokens),
            _checks.timeout(timeout),
            _checks.time_to_live(time_to_live),
        )
        return Capture(native, manifest, self)

    def drain(self, timeout: float = 60.0) -> bool:
        """Waits until no put is queued or running. False if the time ran out first."""
        return _drain(self._native, time.monotonic() + _checks.milliseconds("timeout", timeout) / 1000)

    def stats(self) -> CaptureStats:
        """The counters at this moment."""
        return _stats(self._native)


class _Entry(NamedTuple):
    owner: weakref.ref[CaptureQueue]
    address: str


# Puts go on after their queue's Python object is gone. Each use is one operation on the dict, so there is no
# lock that a fork could leave held.
_queues: dict[_native.CaptureQueue, _Entry] = {}


def _stats(native: _native.CaptureQueue) -> CaptureStats:
    return CaptureStats(*native.stats())


def _drain(native: _native.CaptureQueue, deadline: float) -> bool:
    # In slices, so that Ctrl-C is heard.
    while not native.drain(_checks.milliseconds("timeout", min(max(deadline - time.monotonic(), 0), 0.2))):
        if time.monotonic() >= deadline:
            return False
    return True


def drain_queues(address: str | None = None) -> None:
    """Gives the queues of one daemon, or all, their last chance, and logs the puts that are lost."""
    deadline = time.monotonic() + FINAL_DRAIN_SECONDS
    for native, entry in _queues.copy().items():
        if address not in (None, entry.address):
            continue
        failed_before = _stats(native).failed_puts
        _drain(native, deadline)
        stats = _stats(native)
        if lost := stats.queued_puts + stats.failed_puts - failed_before:
            cause = (
                f"no time was left after {FINAL_DRAIN_SECONDS:g} s" if stats.queued_puts else stats.last_error
            )
            logging.getLogger("statecache").warning(
                "statecache: %d queued puts weren't stored: %s", lost, cause
            )


atexit.register(drain_queues)
