"""Moves one group's pages between the store and the paged cache."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

import statecache

from .._nan import has_nan
from ._groups import Group
from ._messages import Pages
from ._pools import Pool

_STAGED_BYTES = 32 << 20


def _view(pool: Pool, array: torch.Tensor, ids: list[int], first_row: int) -> Any:
    if pool.role == "state":
        return array[ids[0]]
    return statecache.TensorView(array, first_row=first_row, pages=ids)


def _has_nan(pools: list[Pool], pages: Pages) -> bool:
    found = [
        has_nan(values)
        for pool, ids, _ in _pieces(pools, pages, 0)
        for values in pool.floats(pool.array[ids])
    ]
    return bool(found and torch.stack(found).any())


def _pieces(pools: list[Pool], pages: Pages, page_tokens: int) -> Iterator[tuple[Pool, list[int], int]]:
    """Runs of pages that fit a staging buffer, each with its first row."""
    for pool in pools:
        step = max(1, _STAGED_BYTES // (pool.array[0].nbytes * pool.splits))
        for start in range(0, len(pages.ids), step):
            yield pool, pool.page_ids(pages.ids[start : start + step]), (pages.first + start) * page_tokens


class Direct:
    """For a cache in host memory: the client reads and writes the pages themselves."""

    def has_nan(self, pools: list[Pool], pages: Pages) -> bool:
        return _has_nan(pools, pages)

    def load(self, hit: statecache.Hit, group: Group, pools: list[Pool], pages: Pages) -> None:
        hit.read(self._views(group, pools, pages), begin_token=pages.first * group.page_tokens, threads=2)

    def save(self, put: statecache.Put, group: Group, pools: list[Pool], pages: Pages) -> None:
        put.write(self._views(group, pools, pages))

    @staticmethod
    def _views(group: Group, pools: list[Pool], pages: Pages) -> dict[str, Any]:
        first_row = pages.first * group.page_tokens
        return {pool.name: _view(pool, pool.array, pool.page_ids(pages.ids), first_row) for pool in pools}


class Staged:
    """For a cache on a device, and one thread. Layer by layer, pages go through two pinned buffers and a
    stream of their own: the store fills one buffer while the device takes the other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._buffers = [torch.empty(0, dtype=torch.uint8)] * 2
        self._copies: list[Any] = [None, None]
        self._turn = 0

    def load(self, hit: statecache.Hit, group: Group, pools: list[Pool], pages: Pages) -> None:
        with self._on_stream():
            for pool, ids, row in _pieces(pools, pages, group.page_tokens):
                staged = self._next_buffer(pool, len(ids))
                view = _view(pool, staged, list(range(len(ids))), row)
                end = None if group.is_state else row + len(ids) * pool.array.shape[2]
                hit.read({pool.name: view}, begin_token=row, end_token=end)
                pool.array[ids] = staged.to(self._device, non_blocking=True)
                self._copies[self._turn] = self._stream and self._stream.record_event()

    def save(self, put: statecache.Put, group: Group, pools: list[Pool], pages: Pages) -> None:
        with self._on_stream():
            for pool, ids, row in _pieces(pools, pages, group.page_tokens):
                staged = self._next_buffer(pool, len(ids))
                staged.copy_(pool.array[ids])
                put.write({pool.name: _view(pool, staged, list(range(len(ids))), row)})

    def has_nan(self, pools: list[Pool], pages: Pages) -> bool:
        with self._on_stream():
            return _has_nan(pools, pages)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        with torch.inference_mode(), self._stream or contextlib.nullcontext():
            try:
                yield
            finally:
                # After a failure too, since vLLM then gives the pages to someone else.
                if self._stream:
                    self._stream.synchronize()

    def _next_buffer(self, pool: Pool, pages: int) -> torch.Tensor:
        self._turn = turn = 1 - self._turn
        if self._copies[turn]:
            self._copies[turn].synchronize()
        size = pages * pool.array[0].nbytes
        if len(self._buffers[turn]) < size:
            self._buffers[turn] = torch.empty(
                max(size, _STAGED_BYTES), dtype=torch.uint8, pin_memory=self._stream is not None
            )
        return self._buffers[turn][:size].view(pool.array.dtype).view(pages, *pool.array.shape[1:])
