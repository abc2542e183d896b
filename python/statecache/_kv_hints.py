"""Passes the `kv_hints` of an engine's requests on to the daemon, on a thread of its own.

They come from the engine's users, unauthenticated. So all that one can ask for is bounded, an action that
isn't understood is skipped, and one salt's names can't end another's retentions.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ._client import Client
from ._digests import digest_of
from ._errors import Error
from ._guard import Guard, log
from ._manifest import Manifest
from ._prompt import Prompt

# The "cpu." ones are vLLM's own, for its host pool, and "kv.fetch" is what routers send to SGLang.
_RETAIN = ("storage.retain", "cpu.retain")
_RELEASE = ("storage.release", "cpu.release", "cpu.invalidate")
_PREFETCH = ("storage.prefetch", "kv.fetch")
_DEFAULT_TTL_S, _MAX_TTL_S = 300.0, 3600.0
_MAX_ACTIONS = 16
_MAX_LEASE_ID_LENGTH = 256
_MAX_WAITING_CALLS = 1024


@dataclass(eq=False)
class Wish:
    """What one request asked for its state."""

    prefetches: bool = False
    deadlines: dict[str, float] = field(default_factory=dict)  # of its retentions, by name

    @property
    def is_open(self) -> bool:
        return max(self.deadlines.copy().values(), default=0) > time.monotonic()


def _ttl_of(payload: dict[str, Any]) -> float | None:
    ttl = _DEFAULT_TTL_S if payload.get("ttl_s") is None else payload["ttl_s"]
    is_valid = type(ttl) in (int, float) and 0 < ttl < math.inf
    return float(min(ttl, _MAX_TTL_S)) if is_valid else None


class Hints:
    """`take` is for one thread, and the rest for any. No call waits for the daemon."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._guard = Guard()
        self._wishes: weakref.WeakSet[Wish] = weakref.WeakSet()
        self._room = threading.BoundedSemaphore(_MAX_WAITING_CALLS)
        # One thread, so that a release and a retention of one name keep their order.
        self._thread = ThreadPoolExecutor(1, "statecache-hints")

    def take(self, envelope: Any, session_id: str | None, scope: object) -> Wish | None:
        """Carries out a request's releases, and gives the rest. Names count only within the `scope`."""
        if envelope is None or envelope.protocol_version != "0.1":
            return None
        wish = Wish()
        for action in envelope.actions[:_MAX_ACTIONS]:
            if action.action_version.partition(".")[0] != "1":
                continue
            wish.prefetches |= action.action_type in _PREFETCH
            lease_id = action.payload.get("lease_id")
            if lease_id is None and action.action_type != "cpu.invalidate":
                lease_id = session_id
            if not isinstance(lease_id, str) or not 0 < len(lease_id) <= _MAX_LEASE_ID_LENGTH:
                continue
            name = digest_of([scope, lease_id])
            if action.action_type in _RELEASE:
                self._release(name, wish)
            elif action.action_type in _RETAIN and (ttl := _ttl_of(action.payload)):
                wish.deadlines[name] = max(wish.deadlines.get(name, 0), time.monotonic() + ttl)
        self._wishes.add(wish)
        return wish if wish.prefetches or wish.deadlines else None

    def prefetch(self, manifests: Sequence[Manifest], prompt: Callable[[], Prompt]) -> None:
        self._submit(lambda: self._client.prefetch(manifests, prompt()))

    def prefetch_blocks(self, manifest: Manifest, keys: Sequence[str]) -> None:
        self._submit(lambda: self._client.prefetch_blocks(manifest, keys))

    def retain(self, wish: Wish, manifests: Sequence[Manifest], prompt: Callable[[], Prompt]) -> None:
        """It covers what is stored by then, so call it again when more is."""
        self._retain(wish, lambda name, left: self._client.retain(name, manifests, prompt(), duration=left))

    def retain_blocks(self, wish: Wish, manifest: Manifest, keys: Sequence[str]) -> None:
        self._retain(wish, lambda name, left: self._client.retain_blocks(name, manifest, keys, duration=left))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _release(self, name: str, newest: Wish) -> None:
        for wish in [*self._wishes, newest]:
            wish.deadlines.pop(name, None)
        self._submit(lambda: self._client.release(name))

    def _retain(self, wish: Wish, call: Callable[[str, float], object]) -> None:
        def retain_each() -> None:
            for name, deadline in wish.deadlines.copy().items():
                if (left := deadline - time.monotonic()) > 0:
                    call(name, left)

        if wish.is_open:
            self._submit(retain_each)

    def _submit(self, call: Callable[[], object]) -> None:
        def run() -> None:
            try:
                call()
            except Error as error:
                self._guard.warn_once("a request's kv_hints weren't followed: %s", error)
            except Exception:
                log.exception("statecache: a hint failed")
            finally:
                self._room.release()

        if self._room.acquire(blocking=False):
            self._thread.submit(run)
