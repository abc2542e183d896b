"""Keeps vLLM from reusing a save's pages until every rank has read them. For the scheduler's thread."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ._messages import Pages, Prefix, Save

_MAX_SAVES = 256


class Saves:
    def __init__(self, block_pool: Any) -> None:
        self._pool = block_pool
        self._numbers = itertools.count()
        self._unsent: list[Save] = []
        self._pages: dict[int, list[Pages]] = {}
        self._ended_ranks: Counter[int] = Counter()

    @property
    def is_busy(self) -> bool:
        return bool(self._pages)

    def pin(self, pages: Iterable[Pages]) -> None:
        self._pool.touch(self._blocks(pages))

    def unpin(self, pages: Iterable[Pages]) -> None:
        # vLLM evicts in this order, and a prefix should lose its tail first.
        self._pool.free_blocks(self._blocks(pages)[::-1])

    def add(self, prefix: Prefix, pages: list[Pages]) -> None:
        """Drops the save if too many are waiting."""
        if len(self._pages) < _MAX_SAVES:
            number = next(self._numbers)
            self.pin(pages)
            self._pages[number] = pages
            self._unsent.append(Save(number, prefix, pages))

    def take_unsent(self) -> list[Save]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def note_ended(self, ranks: Counter[int], all_ranks: int) -> None:
        self._ended_ranks.update(ranks)
        for number in ranks:
            if self._ended_ranks[number] == all_ranks:
                del self._ended_ranks[number]
                self.unpin(self._pages.pop(number))

    def _blocks(self, pages: Iterable[Pages]) -> list[Any]:
        return [self._pool.blocks[page] for run in pages for page in run.ids]
