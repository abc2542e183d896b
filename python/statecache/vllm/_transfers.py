"""Moves groups' pages between the store and the paged cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import statecache

from .._nan import has_nan
from ..gpu import Transfers
from ._groups import Group
from ._messages import Pages
from ._pools import Pool

Run = tuple[Group, list[Pool], Pages]


def _views(group: Group, pools: list[Pool], pages: Pages) -> dict[str, Any]:
    if group.is_state:
        return {pool.name: pool.array[pages.ids[0]] for pool in pools}
    # Most pools have the same pages, which are then checked and uploaded once.
    ids = {splits: pool.page_ids(pages.ids) for splits, pool in {pool.splits: pool for pool in pools}.items()}
    return {
        pool.name: statecache.TensorView(
            pool.array, first_row=pages.first * pool.rows_in_page(group), pages=ids[pool.splits]
        )
        for pool in pools
    }


def _all_views(runs: Sequence[Run]) -> dict[str, Any]:
    return {name: view for run in runs for name, view in _views(*run).items()}


class Direct:
    """For a cache in host memory: the client reads and writes the pages themselves."""

    def load(self, hit: statecache.Hit, run: Run, step: Any) -> None:
        group, _, pages = run
        hit.read(_views(*run), begin_token=pages.first * group.page_tokens, threads=2)

    def save(
        self,
        put: statecache.Put,
        manifest: statecache.Manifest,
        runs: Sequence[Run],
        step: Any,
        on_copied: Callable[[], None],
    ) -> bool:
        """False if a page has NaN. Once `on_copied` is called, no page is read any more."""
        # One page at a time needs no copy.
        pages = (
            (pool, pool.array[page])
            for _, pools, own in runs
            for pool in pools
            for page in pool.page_ids(own.ids)
        )
        if any(has_nan(floats) for pool, page in pages for floats in pool.floats(page)):
            return False
        for run in runs:
            put.write(_views(*run))
        on_copied()
        return True


class OnDevice:
    """The same for a cache on a GPU. `step` is the event after the forward pass that it must follow."""

    def __init__(self, device: torch.device, **options: Any) -> None:
        self._loads = Transfers(device, **options)
        # Saves have a pipeline of their own, so that a slow store holds up no load.
        self._saves = Transfers(device, threads=2, **options)

    def load(self, hit: statecache.Hit, run: Run, step: Any) -> None:
        group, _, pages = run
        self._loads.restore(hit, _views(*run), begin_token=pages.first * group.page_tokens, after=step)

    def save(
        self,
        put: statecache.Put,
        manifest: statecache.Manifest,
        runs: Sequence[Run],
        step: Any,
        on_copied: Callable[[], None],
    ) -> bool:
        pools = {pool.name: pool for _, own, _ in runs for pool in own}

        def is_faulty(name: str, rows: torch.Tensor) -> list[torch.Tensor]:
            return [has_nan(floats) for floats in pools[name].floats(rows)]

        return self._saves.save(
            manifest, _all_views(runs), put.write, is_faulty=is_faulty, on_copied=on_copied, after=step
        )


def transfer_for(device: torch.device) -> Direct | OnDevice:
    """Threads may share it."""
    return Direct() if device.type == "cpu" else OnDevice(device)
