"""One of SGLang's host pools as keyed blocks. Every call blocks, and a fault in one is a miss."""

import collections
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import statecache

from .._blocks import BlockStore
from .._notes import NOTE, Notes
from .._terms import Terms
from ._pages import Arrays, Pages

_READ_THREADS = min(4, len(os.sched_getaffinity(0)))
_MAX_LOSSY_PAGES = 1 << 18


class PoolStore:
    """Threads may share it."""

    def __init__(self, pages: Pages, blocks: BlockStore, notes: Notes | None) -> None:
        self.manifest = blocks.manifest
        self._pages = pages
        self._blocks = blocks
        self._notes = notes
        self._is_lossy = any(tensor.store is not None for tensor in self.manifest.tensors)
        # SGLang may offer a page again that it has from us, and no value may be quantized twice.
        self._restored_lossily: collections.OrderedDict[str, None] = collections.OrderedDict()
        self._lock = threading.Lock()

    def probe(self, keys: Sequence[str], *, counts_losses: bool) -> list[bool]:
        """SGLang asks only about pages that it lacks, so it computes those that are absent."""
        found = self._blocks.probe(keys, counts_losses=counts_losses)
        if self._restored_lossily:
            with self._lock:
                for key, is_stored in zip(keys, found, strict=True):
                    if not is_stored:
                        self._restored_lossily.pop(key, None)
        return found

    def read(self, keys: Sequence[str], slots: Any) -> int:
        """How many of the first pages were filled. `slots` has every slot of each."""
        if (pages := self._first_slots(keys, slots)) is None:
            return 0
        buffers: dict[int, Arrays] = {}
        filled = self._blocks.read(
            keys, lambda index: buffers.setdefault(index, self._pages.buffers(pages[index])), _READ_THREADS
        )
        for index in range(filled):
            self._pages.finish_read(pages[index], buffers[index])
        if self._is_lossy:
            with self._lock:
                for key in keys[:filled]:
                    self._restored_lossily[key] = None
                    self._restored_lossily.move_to_end(key)
                while len(self._restored_lossily) > _MAX_LOSSY_PAGES:
                    self._restored_lossily.popitem(last=False)
        return filled

    def write(
        self,
        keys: Sequence[str],
        slots: Any,
        parents: Sequence[str],
        notes: Mapping[str, object],
        terms: Terms,
    ) -> int:
        """How many of the first pages need no other attempt."""
        if (pages := self._first_slots(keys, slots)) is None:
            return 0
        with self._lock:
            due = [index for index, key in enumerate(keys) if key not in self._restored_lossily]

        def block_of(place: int) -> statecache.KeyedBlock | None:
            index = due[place]
            if (arrays := self._pages.sources(pages[index])) is None:
                return None
            if self._notes is not None:
                arrays[NOTE] = self._notes.pack(notes.get(keys[index]))
            return statecache.KeyedBlock(keys[index], self._pages.tokens, arrays, parents[index])

        return [*due, len(keys)][self._blocks.write(len(due), block_of, terms)]

    def _first_slots(self, keys: Sequence[str], slots: Any) -> list[int] | None:
        if slots is None or len(slots) != len(keys) * self._pages.slots:
            return None
        pages: list[int] = slots[:: self._pages.slots].tolist()
        return pages
