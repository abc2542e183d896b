"""The connector in each rank's process: it loads and saves pages behind the forward pass."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

import statecache

from .._guard import Guard, log
from .._options import Options
from ._adapters import digest_of_adapter
from ._groups import Group, alignment_of, block_tokens_of
from ._identity import identity_of
from ._messages import Load, Pages, Save
from ._pools import pools_of
from ._transfers import Direct, Staged
from ._weights import digest_of_weights

_Key = TypeVar("_Key")

_LOAD_THREADS = 2


def _take_ended(running: dict[_Key, Future[bool]]) -> dict[_Key, bool]:
    return {key: running.pop(key).result() for key, future in list(running.items()) if future.done()}


class Worker:
    """For the model runner's thread."""

    def __init__(
        self, config: Any, cache_config: Any, groups: list[Group], options: Options, caches: Mapping[str, Any]
    ) -> None:
        self._groups = groups
        self._pools = pools_of(cache_config, groups, caches, config.cache_config.cache_dtype)
        pools = [(pool, group) for group, own in zip(groups, self._pools, strict=True) for pool in own]
        layout = [(pool.name, pool.array.shape[1:], pool.splits, group.page_tokens) for pool, group in pools]
        states = [getattr(each.kv_cache_spec, "shapes", None) for each in cache_config.kv_cache_groups]
        dtypes = [getattr(each.kv_cache_spec, "dtypes", None) for each in cache_config.kv_cache_groups]
        weights = options.weights or digest_of_weights(config)
        self.knows_weights = weights is not None
        self.manifest = statecache.Manifest(
            {
                "version": 1,
                "label": f"{config.model_config.served_model_name} on vLLM",
                "identity": identity_of(
                    config, weights or "unknown", [cache_config.kv_cache_layout, layout, states, dtypes]
                ),
                "block_tokens": block_tokens_of(groups),
                "storage": dict(options.storage or {}),
                "tensors": [pool.describe(group) for pool, group in pools],
            }
        )
        self._device = pools[0][0].array.device
        self._client = options.client()
        self._guard = Guard()
        self._per_thread = threading.local()
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "statecache-load")
        # One thread, since each of a request's saves builds on the one before.
        self._saver = ThreadPoolExecutor(1, "statecache-save")
        self._loads: dict[str, Future[bool]] = {}
        self._saves: dict[int, Future[bool]] = {}

    def start_loads(self, loads: list[Load]) -> None:
        for load in loads:
            self._loads[load.request_id] = self._submit(self._loaders, self._load, load)

    def start_saves(self, saves: list[Save]) -> None:
        for save in saves:
            self._saves[save.number] = self._submit(self._saver, self._save, save)

    def ended_loads(self) -> dict[str, bool]:
        """By request, whether its pages are valid."""
        return _take_ended(self._loads)

    def ended_saves(self) -> Counter[int]:
        return Counter(_take_ended(self._saves).keys())

    def close(self) -> None:
        self._loaders.shutdown(cancel_futures=True)
        self._saver.shutdown()

    def _submit(self, threads: ThreadPoolExecutor, move: Callable[[Any], bool], job: object) -> Future[bool]:
        # The device may not have run this step's forward pass yet.
        step = None if self._device.type == "cpu" else torch.accelerator.current_stream().record_event()

        def run() -> bool:
            try:
                if step is not None:
                    step.synchronize()
                return bool(self._guard.attempt(lambda: move(job)))
            except Exception:
                log.exception("statecache: a transfer failed")
                return False

        return threads.submit(run)

    def _transfer(self) -> Direct | Staged:
        if not hasattr(self._per_thread, "transfer"):
            self._per_thread.transfer = Direct() if self._device.type == "cpu" else Staged(self._device)
        transfer: Direct | Staged = self._per_thread.transfer
        return transfer

    def _load(self, load: Load) -> bool:
        with self._client.attach(load.lease_id, self.manifest) as hit:
            # Groups lie over the same memory, so each is a read of its own.
            for group, pools, pages in zip(self._groups, self._pools, load.pages, strict=True):
                if pools:
                    self._transfer().load(hit, group, pools, pages)
        return True

    def _save(self, save: Save) -> bool:
        # The scheduler checked before the forward pass, for which vLLM may have read the files again.
        if save.prefix.adapter and digest_of_adapter(save.prefix.adapter[0]) != save.prefix.adapter[1]:
            return False
        parts = list(zip(self._groups, self._pools, save.pages, strict=True))
        offers = {
            pool.name: 0 if group.is_state else pages.first * group.page_tokens
            for group, pools, pages in parts
            for pool in pools
        }
        with self._client.begin_put(
            self.manifest, save.prefix.prompt(alignment_of(self._groups)), offers
        ) as put:
            first_missing = {rows.name: rows.begin_row for rows in reversed(put.missing)}
            for group, pools, pages in parts:
                if pools and (row := first_missing.get(pools[0].name)) is not None:
                    stored = 0 if group.is_state else row // group.page_tokens - pages.first
                    missing = Pages(pages.first + stored, pages.ids[stored:])
                    if self._transfer().has_nan(pools, missing):
                        self._guard.warn_once("this engine computed state with NaN, which isn't stored")
                        return False
                    self._transfer().save(put, group, pools, missing)
            put.commit()
        return True
