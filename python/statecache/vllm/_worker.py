"""The connector in each rank's process: it loads and saves pages behind the forward pass."""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group

import statecache

from .._guard import Guard, log
from .._options import Options
from .._terms import Terms
from ..gpu._streams import start_thread_on, work_so_far
from ._adapters import digest_of_adapter
from ._groups import Group
from ._messages import Load, Orders, Pages, Report, Save
from ._parts import Part, parts_of
from ._pools import Layer
from ._transfers import Run, transfer_for

_LOAD_THREADS = 2
_DRAIN_S = 5.0

# For the scheduler's calls, by the id of the model's config: a MultiConnector copies the rest.
_workers: "weakref.WeakValueDictionary[int, Worker]" = weakref.WeakValueDictionary()


def report_manifests(vllm_worker: Any) -> Report:
    worker = _workers[id(vllm_worker.vllm_config.model_config)]
    worker.start_loads(Orders(wants_manifests=True))
    return worker.report() or Report()


def await_loads(vllm_worker: Any) -> int:
    return _workers[id(vllm_worker.vllm_config.model_config)].await_loads()


def drain_saves(vllm_worker: Any, orders: Orders) -> Report:
    worker = _workers[id(vllm_worker.vllm_config.model_config)]
    worker.cancel_saves(orders)
    worker.start_saves(orders)
    worker.drain()
    return worker.report() or Report()


@dataclass(frozen=True)
class _Saving:
    is_cancelled: threading.Event
    is_stored: Future[bool]


class Worker:
    """For the model runner's thread."""

    def __init__(
        self,
        config: Any,
        groups: list[Group],
        layers: list[list[Layer]],
        identity: dict[str, Any] | None,
        options: Options,
    ) -> None:
        """`layers` has those of each group. Without an identity, nothing is loaded or saved."""
        self._groups = groups
        self._parts = None if identity is None else parts_of(config, groups, layers, identity, options)
        self._rank = (get_pp_group().rank_in_group, get_tp_group().rank_in_group)
        self._device = next(
            (layer.whole.array.device for own in layers for layer in own), torch.device("cpu")
        )
        self._client = options.client()
        self._guard = Guard(reports_outages=False)
        self._transfer = transfer_for(self._device)
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "statecache-load", start_thread_on, (self._device,))
        # One thread, since each of a request's saves builds on the one before.
        self._saver = ThreadPoolExecutor(1, "statecache-save", start_thread_on, (self._device,))
        self._loads: dict[str, Future[float | None]] = {}
        self._loads_started = 0
        self._saves: dict[int, _Saving] = {}
        self._report = Report()
        _workers[id(config.model_config)] = self
        if self._parts:
            ids = ", ".join(part.manifest.id[:12] for part in self._parts)
            log.info("statecache: using the daemon at %r, with the manifests %s", self._client.address, ids)

    def cancel_saves(self, orders: Orders) -> None:
        """Before anything of the step writes to a page."""
        for number in orders.cancelled:
            if saving := self._saves.get(number):
                saving.is_cancelled.set()

    def start_loads(self, orders: Orders) -> None:
        if orders.wants_manifests:
            saved = [part.manifest.to_json() for part in self._parts or () if part.is_saved_here]
            self._report.manifests[self._rank] = None if self._parts is None else saved
        self._loads_started += len(orders.loads)
        for load in orders.loads:
            self._loads[load.request_id] = self._submit(self._loaders, self._load, load)

    def start_saves(self, orders: Orders) -> None:
        for save in orders.saves:
            is_cancelled = threading.Event()
            self._saves[save.number] = _Saving(
                is_cancelled, self._submit(self._saver, self._save, save, is_cancelled)
            )

    def ended_loads(self) -> dict[str, bool]:
        """By request, whether its pages are valid."""
        ended = {key: self._loads.pop(key).result() for key, load in list(self._loads.items()) if load.done()}
        self._report.load_seconds += [(key, seconds) for key, seconds in ended.items() if seconds]
        return {key: seconds is not None for key, seconds in ended.items()}

    def await_loads(self) -> int:
        """How many loads have ever ended. The next step still reports the latest."""
        wait(self._loads.values())  # their calls to the daemon have timeouts
        return self._loads_started

    def report(self) -> Report | None:
        # Saves end in order.
        while self._saves and self._saves[number := next(iter(self._saves))].is_stored.done():
            self._report.ended_saves[number] = 1
            if not self._saves.pop(number).is_stored.result():
                self._report.failed_saves.add(number)
        report, self._report = self._report, Report()
        return None if report == Report() else report

    def drain(self) -> None:
        """Afterwards no save reads the cache. Those that don't end in time are cancelled."""
        running = [saving.is_stored for saving in self._saves.values()]
        wait(running, _DRAIN_S)
        for saving in self._saves.values():
            saving.is_cancelled.set()
        wait(running)  # for one call to the daemon, which has a timeout

    def close(self) -> None:
        self._loaders.shutdown(cancel_futures=True)
        self.drain()
        self._saver.shutdown()

    def _submit(self, threads: ThreadPoolExecutor, move: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Its result is None after a fault."""
        # The device may not have run this step's forward pass yet.
        step = work_so_far(self._device)
        return threads.submit(self._guard.attempt_or_log, lambda: move(step, *arguments))

    def _load(self, step: Any, load: Load) -> float:
        began = time.monotonic()
        for part in self._parts or ():
            with self._client.attach(load.lease_id, part.manifest) as hit:
                # Groups lie over the same memory, so each is a read of its own.
                for group, pools, pages in zip(self._groups, part.pools, load.pages, strict=True):
                    if pools and pages.ids:
                        self._transfer.load(hit, (group, pools, pages), step)
        return time.monotonic() - began

    def _save(self, step: Any, save: Save, is_cancelled: threading.Event) -> bool:
        parts = [part for part in self._parts or () if part.is_saved_here]
        if not parts or is_cancelled.is_set():
            return not parts
        # The scheduler checked before the forward pass, for which vLLM may have read the files again.
        if save.prefix.adapter and digest_of_adapter(save.prefix.adapter[0]) != save.prefix.adapter[1]:
            return False
        prompt = save.prefix.prompt()
        try:
            return all(
                self._save_part(step, part, prompt, save.prefix.terms, save.pages, is_cancelled)
                for part in parts
            )
        except statecache.Error as error:
            # What the save builds on was dropped or evicted. That is routine, and the scheduler mends it.
            if error.code != statecache.ErrorCode.MISSING_PREFIX:
                raise
            return False

    def _save_part(
        self,
        step: Any,
        part: Part,
        prompt: statecache.Prompt,
        terms: Terms,
        offered: list[Pages],
        is_cancelled: threading.Event,
    ) -> bool:
        runs = list(zip(self._groups, part.pools, offered, strict=True))
        offers = {
            pool.name: 0 if group.is_state else pages.first * pool.rows_in_page(group)
            for group, pools, pages in runs
            for pool in pools
        }
        with self._client.begin_put(
            part.manifest, prompt, offers, time_to_live=terms.time_to_live, user_salt=terms.user_salt
        ) as put:
            first_missing = {rows.name: rows.begin_row for rows in reversed(put.missing)}
            missing: list[Run] = []
            for group, pools, pages in runs:
                if pools and (row := first_missing.get(pools[0].name)) is not None:
                    stored = 0 if group.is_state else row // pools[0].rows_in_page(group) - pages.first
                    missing.append((group, pools, Pages(pages.first + stored, pages.ids[stored:])))
            # If the save wasn't cancelled when its last byte was read, none was overwritten before that.
            is_intact = threading.Event()

            def note_copied() -> None:
                if not is_cancelled.is_set():
                    is_intact.set()

            if is_cancelled.is_set():
                return False
            if not self._transfer.save(put, part.manifest, missing, step, note_copied):
                if is_intact.is_set() or not is_cancelled.is_set():
                    self._guard.warn_once("this engine computed state with NaN, which isn't stored")
                return False
            if not is_intact.is_set():
                return False
            put.commit()
        return True
