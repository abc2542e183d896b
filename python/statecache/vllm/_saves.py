"""The saves that wait or run, and which of them are dropped when there are too many.

For the scheduler's thread.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ._holds import Hold, Holds
from ._messages import Prefix, Report, Save
from ._metrics import Counts

_MAX_SAVES = 1024


@dataclass
class _Waiting:
    save: Save
    hold: Hold
    request_id: str
    continues_a_hit: bool
    ranks_left: int
    on_stored: Callable[[], None]
    is_sent: bool = False
    has_failed: bool = False


class Saves:
    def __init__(
        self, holds: Holds, max_idle_pages: int, ranks: int, counts: Counts, on_gap: Callable[[str], None]
    ) -> None:
        """`on_gap` gets the id of a request whose save didn't reach the store."""
        self._holds = holds
        self._max_idle_pages = max_idle_pages
        self._ranks = ranks
        self._counts = counts
        self._on_gap = on_gap
        self._numbers = itertools.count()
        self._waiting: dict[int, _Waiting] = {}  # oldest first
        self._cancelled: list[int] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._cancelled)

    @property
    def has_unsent(self) -> bool:
        return bool(self._waiting) and not next(reversed(self._waiting.values())).is_sent

    def add(
        self,
        request_id: str,
        prefix: Prefix,
        hold: Hold,
        on_stored: Callable[[], None],
        *,
        continues_a_hit: bool,
    ) -> None:
        """Takes over the hold."""
        number = next(self._numbers)
        hold.on_lost = lambda: self._drop(number)
        save = Save(number, prefix, hold.pages)
        self._waiting[number] = _Waiting(save, hold, request_id, continues_a_hit, self._ranks, on_stored)

    def trim(self) -> None:
        """Drops the least valuable saves while they keep too many pages that no request uses.

        A prompt that hit belongs to a conversation that goes on, so it outranks a new one. Among equals the
        newest goes first, since a request's later saves build on its earlier ones.
        """
        if len(self._holds) <= self._max_idle_pages and len(self._waiting) <= _MAX_SAVES:
            return
        excess = self._holds.idle_pages() - self._max_idle_pages
        ranked = sorted(self._waiting.values(), key=lambda each: not each.continues_a_hit)
        for waiting in reversed(ranked):
            is_crowded = len(self._waiting) > _MAX_SAVES
            if excess <= 0 and not is_crowded:
                return
            idle = self._holds.idle_pages(waiting.hold)
            # One request may exceed the share, or a prompt that is longer than that would never be saved.
            if is_crowded or (idle and waiting.request_id != ranked[0].request_id):
                excess -= idle
                self._drop(waiting.save.number)

    def take_unsent(self) -> list[Save]:
        unsent = [each for each in self._waiting.values() if not each.is_sent] if self.has_unsent else []
        for waiting in unsent:
            waiting.is_sent = True
        return [waiting.save for waiting in unsent]

    def take_cancelled(self) -> list[int]:
        cancelled, self._cancelled = self._cancelled, []
        return cancelled

    def note(self, report: Report) -> None:
        for number, ranks in report.ended_saves.items():
            if (waiting := self._waiting.get(number)) is None:
                continue
            waiting.ranks_left -= ranks
            waiting.has_failed |= number in report.failed_saves
            if waiting.ranks_left == 0:
                self._holds.release(self._waiting.pop(number).hold)
                if waiting.has_failed:
                    self._counts["saves_failed"] += 1
                    self._on_gap(waiting.request_id)
                else:
                    waiting.on_stored()

    def _drop(self, number: int) -> None:
        if (dropped := self._waiting.get(number)) is None:
            return
        later = [
            key
            for key, each in self._waiting.items()
            if key >= number and each.request_id == dropped.request_id
        ]
        for waiting in map(self._waiting.pop, later):
            self._holds.release(waiting.hold)
            self._counts["saves_dropped"] += 1
            if waiting.is_sent:
                self._cancelled.append(waiting.save.number)
        self._on_gap(dropped.request_id)
