"""Tells the daemon what became of each request.

A plug-in sees no requests. So a lookup stands for one, together with the next load of its chunks.
"""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

import statecache

_MAX_OPEN_LOOKUPS = 256
_MAX_WAIT_FOR_LOAD_S = 60.0


@dataclass(frozen=True, eq=False)
class _Lookup:
    manifest: statecache.Manifest
    prompt_tokens: int
    found: dict[Hashable, int]  # the tokens of each of its first chunks that are stored, in order
    deadline: float


class Outcomes:
    """Threads may share it, and no call waits for the daemon."""

    def __init__(self, report: Callable[[statecache.Manifest, statecache.Outcome], None]) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._open: list[_Lookup] = []  # oldest first

    def note_lookup(
        self, manifest: statecache.Manifest, keys: Sequence[Hashable], found: Sequence[int], chunk_tokens: int
    ) -> None:
        """Of one rank's chunks, in the prompt's order. `found` has each one's stored tokens, or 0."""
        leading = dict(zip(keys, itertools.takewhile(bool, found), strict=False))
        now = time.monotonic()
        lookup = _Lookup(
            manifest, sum(each or chunk_tokens for each in found), leading, now + _MAX_WAIT_FOR_LOAD_S
        )
        if not leading:
            self._send(lookup)
        with self._lock:
            self._open += [lookup] if leading else []
            while self._open and (len(self._open) > _MAX_OPEN_LOOKUPS or self._open[0].deadline < now):
                self._send(self._open.pop(0))

    def note_load(self, keys: Collection[Hashable], filled: Collection[Hashable], seconds: float) -> bool:
        """False if no lookup waits for it."""
        with self._lock:
            # The last chunk tells apart prompts that begin alike.
            lookups = (each for each in self._open if next(reversed(each.found)) in keys)
            others = (each for each in self._open if not each.found.keys().isdisjoint(keys))
            if (lookup := next(itertools.chain(lookups, others), None)) is None:
                return False
            self._open.remove(lookup)
        self._send(lookup, keys, filled, seconds)
        return True

    def note_unlock(self, keys: Collection[Hashable], is_locked: Callable[[Hashable], bool]) -> None:
        """A lookup whose chunks are all unlocked will have no load."""
        with self._lock:
            touched = [each for each in self._open if not each.found.keys().isdisjoint(keys)]
            for lookup in (each for each in touched if not any(map(is_locked, each.found))):
                self._open.remove(lookup)
                self._send(lookup)

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._send(self._open.pop())

    def _send(
        self,
        lookup: _Lookup,
        asked: Collection[Hashable] = (),
        filled: Collection[Hashable] = (),
        seconds: float = 0.0,
    ) -> None:
        """LMCache or the engine had the stored chunks that come before the first that was asked for."""
        keys = [*lookup.found]
        own = [*itertools.takewhile(lambda key: key not in asked, keys)]
        restored = itertools.takewhile(lambda key: key in filled, keys[len(own) :])
        outcome = statecache.Outcome(
            prompt_tokens=lookup.prompt_tokens,
            engine_cached_tokens=sum(lookup.found[key] for key in own),
            restored_tokens=sum(lookup.found[key] for key in restored),
            restore_seconds=seconds,
        )
        self._report(lookup.manifest, outcome)
