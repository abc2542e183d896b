"""Moves one group's pages between the store and the paged cache."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import statecache

from .._nan import has_nan
from ._groups import Group
from ._messages import Pages
from ._pools import Pool

_STAGED_BYTES = 32 << 20
_ALIGN_BYTES = 64


def _view(pool: Pool, array: torch.Tensor, ids: list[int], first_row: int) -> Any:
    if pool.role == "state":
        return array[ids[0]]
    return statecache.TensorView(array, first_row=first_row, pages=ids)


def _any_nan(pages: Iterable[tuple[Pool, torch.Tensor]]) -> bool:
    found = [has_nan(each) for pool, values in pages for each in pool.floats(values)]
    return bool(found and torch.stack(found).any())


def _runs(pools: list[Pool], pages: Pages) -> Iterator[Pages]:
    """Cuts the pages so that a run of all pools together fits a staging buffer, or is one page."""
    step = max(1, _STAGED_BYTES // sum(pool.array[0].nbytes * pool.splits for pool in pools))
    for start in range(0, len(pages.ids), step):
        yield Pages(pages.first + start, pages.ids[start : start + step])


def _indexes(pools: list[Pool], run: Pages) -> list[torch.Tensor]:
    """Each pool's pages, on its device. Most pools have the same, which are uploaded once."""
    kinds = {pool.splits: pool for pool in pools}
    made = {
        splits: torch.tensor(pool.page_ids(run.ids), device=pool.array.device)
        for splits, pool in kinds.items()
    }
    return [made[pool.splits] for pool in pools]


class Direct:
    """For a cache in host memory: the client reads and writes the pages themselves."""

    def load(self, hit: statecache.Hit, group: Group, pools: list[Pool], pages: Pages) -> None:
        hit.read(self._views(group, pools, pages), begin_token=pages.first * group.page_tokens, threads=2)

    def save(self, put: statecache.Put, group: Group, pools: list[Pool], pages: Pages) -> bool:
        """False if a page has NaN."""
        # One page at a time needs no copy.
        pairs = [(pool, page) for pool in pools for page in pool.page_ids(pages.ids)]
        if _any_nan((pool, pool.array[page]) for pool, page in pairs):
            return False
        put.write(self._views(group, pools, pages))
        return True

    @staticmethod
    def _views(group: Group, pools: list[Pool], pages: Pages) -> dict[str, Any]:
        first_row = pages.first * group.page_tokens
        return {pool.name: _view(pool, pool.array, pool.page_ids(pages.ids), first_row) for pool in pools}


class Staged:
    """For a cache on a device, and one thread.

    A run of pages of all layers crosses the bus in one copy, on a stream of its own. There are two pinned
    buffers, so that the store fills one while the device takes the other.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._buffers = [torch.empty(0, dtype=torch.uint8)] * 2
        self._copies: list[Any] = [None, None]
        self._turn = 0

    def load(self, hit: statecache.Hit, group: Group, pools: list[Pool], pages: Pages) -> None:
        with self._on_stream():
            for run in _runs(pools, pages):
                host, first_row = self._next_buffer(pools, run), run.first * group.page_tokens
                end = None if group.is_state else first_row + len(run.ids) * group.page_tokens
                hit.read(self._views(pools, run, host, first_row), begin_token=first_row, end_token=end)
                # The upload of an index waits for the stream, so it goes before the large copy.
                indexes = _indexes(pools, run)
                arrived = self._carve(pools, run, host.to(self._device, non_blocking=True))
                self._copies[self._turn] = self._stream and self._stream.record_event()
                for pool, index, values in zip(pools, indexes, arrived, strict=True):
                    pool.array.index_copy_(0, index, values)

    def save(self, put: statecache.Put, group: Group, pools: list[Pool], pages: Pages) -> bool:
        """False if a page has NaN."""
        with self._on_stream():
            for run in _runs(pools, pages):
                host = self._next_buffer(pools, run)
                packed = torch.empty(len(host), dtype=torch.uint8, device=self._device)
                gathered = self._carve(pools, run, packed)
                for pool, index, values in zip(pools, _indexes(pools, run), gathered, strict=True):
                    torch.index_select(pool.array, 0, index, out=values)
                if _any_nan(zip(pools, gathered, strict=True)):
                    return False
                host.copy_(packed)
                put.write(self._views(pools, run, host, run.first * group.page_tokens))
        return True

    @staticmethod
    def _starts(pools: list[Pool], run: Pages) -> list[int]:
        """Where each pool's pages lie in a buffer, and then the buffer's size."""
        sizes = (pool.array[0].nbytes * pool.splits * len(run.ids) for pool in pools)
        return [0, *itertools.accumulate(-(-size // _ALIGN_BYTES) * _ALIGN_BYTES for size in sizes)]

    def _carve(self, pools: list[Pool], run: Pages, buffer: torch.Tensor) -> list[torch.Tensor]:
        arrays = []
        for pool, start in zip(pools, self._starts(pools, run), strict=False):
            page, count = pool.array[0], pool.splits * len(run.ids)
            arrays.append(
                buffer[start : start + count * page.nbytes].view(page.dtype).view(count, *page.shape)
            )
        return arrays

    def _views(self, pools: list[Pool], run: Pages, host: torch.Tensor, first_row: int) -> dict[str, Any]:
        arrays = zip(pools, self._carve(pools, run, host), strict=True)
        return {pool.name: _view(pool, array, list(range(len(array))), first_row) for pool, array in arrays}

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        with torch.inference_mode(), self._stream or contextlib.nullcontext():
            try:
                yield
            finally:
                # After a failure too, since vLLM then gives the pages to someone else.
                if self._stream:
                    self._stream.synchronize()

    def _next_buffer(self, pools: list[Pool], run: Pages) -> torch.Tensor:
        self._turn = turn = 1 - self._turn
        if self._copies[turn]:
            self._copies[turn].synchronize()
        size = self._starts(pools, run)[-1]
        if len(self._buffers[turn]) < size:
            self._buffers[turn] = torch.empty(
                max(size, _STAGED_BYTES), dtype=torch.uint8, pin_memory=self._stream is not None
            )
        return self._buffers[turn][:size]
