"""Pages of an 8B-class model between SGLang's host pool and storage, beside its own `fast_file` back end."""

import contextlib
import hashlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import misses_and_hits
import sglang_pools
import torch
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorageExtraInfo
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

import statecache
from statecache.sglang._flags import LOADING

PAGE_TOKENS = 64
PAGES = 128  # 1 GiB
SHAPE = (32, 8, 128)
CAPACITY = 3 << 30  # so that a run's pages outlast the eviction that makes room for them
ROUNDS = 5
READ_WORKERS = (1, 2, 4)

_RUNS = itertools.count()


@dataclass
class Side:
    """It sets from the first half of the pool, and gets into the second."""

    label: str
    backend: Any
    pool: Any
    keys: list[str] = field(default_factory=list)  # of its last set

    def set_s(self) -> float:
        os.sync()  # neither side pays for the other's writing
        run = next(_RUNS)
        self.keys[:] = [hashlib.sha256(f"{run}-{page}".encode()).hexdigest() for page in range(PAGES)]
        return self._time(self.backend.batch_set_v1, 0)

    def get_s(self) -> float:
        sources, targets = self.pool.kv_buffer.view(torch.int64).chunk(2, dim=1)
        targets.zero_()
        seconds = self._time(self._find_and_get, PAGES)
        if not torch.equal(sources, targets):
            raise RuntimeError(f"{self.label} gave wrong bytes")
        return seconds

    def _find_and_get(self, keys: list[str], slots: Any, extra_info: Any) -> Any:
        return [
            self.backend.batch_exists(keys, extra_info) == len(keys),
            *self.backend.batch_get_v1(keys, slots, extra_info),
        ]

    def _time(self, call: Callable[[list[str], Any, Any], list[bool]], first_page: int) -> float:
        """In the controller's batches."""
        slots = torch.arange(first_page * PAGE_TOKENS, (first_page + PAGES) * PAGE_TOKENS).view(PAGES, -1)
        started = time.perf_counter()
        for first in range(0, PAGES, STORAGE_BATCH_SIZE):
            batch = slice(first, first + STORAGE_BATCH_SIZE)
            if not all(
                call(self.keys[batch], slots[batch].flatten(), HiCacheStorageExtraInfo(self.keys[:first]))
            ):
                raise RuntimeError(f"{self.label} lost a page")
        return time.perf_counter() - started


def compare(title: str, run: Callable[[Side], float], ours: Side, theirs: list[Side]) -> float:
    """Ours over the best of theirs."""
    sides = [ours, *theirs]
    rounds = [[run(side) for side in sides] for _ in range(ROUNDS)]
    print(f"{title:<40}{'GB/s':>7}{'spread':>17}")
    medians = []
    for side, seconds in zip(sides, zip(*rounds, strict=True), strict=True):
        rates = [side.pool.kv_buffer.nbytes / 2 / each / 1e9 for each in seconds]
        medians.append(statistics.median(rates))
        print(
            f"  {side.label:<38}{medians[-1]:>7.2f}{f'{min(rates):.2f} to {max(rates):.2f}':>17}", flush=True
        )
    return float(medians[0] / max(medians[1:]))


def measure(only: str | None) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(get_context().override_server_args())
        _, pool = sglang_pools.dense_pools(2 * PAGES, PAGE_TOKENS, "page_first", SHAPE)
        pool.kv_buffer.normal_()

        def side(label: str, name: str, extra_config: dict[str, Any], keys: list[str]) -> Side:
            backend = StorageBackendFactory.create_backend(
                name, sglang_pools.storage_config(extra_config), pool
            )
            backend.register_mem_pool_host(pool)
            stack.callback(backend.close)
            return Side(label, backend, pool, keys)

        ours_at, theirs_at = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        # Nothing is read twice, so the default policy might give up a run's own pages.
        daemon = stack.enter_context(
            statecache.Daemon(ours_at, capacity=CAPACITY, eviction="lru", start_timeout=60)
        )
        ours = side("statecache", "dynamic", LOADING | {"address": daemon.address, "weights": "bench"}, [])
        theirs = side("fast_file", "fast_file", {"file_storage_path": theirs_at, "max_size": CAPACITY}, [])
        while not daemon.admin.stats()["evicted_files"]:
            ours.set_s()
            theirs.set_s()

        ratios = {}
        if only in (None, "sglang_set_file"):
            ratios["sglang_set_file"] = compare("Set of 1 GiB, full store", Side.set_s, ours, [theirs])
        if only in (None, "sglang_get_file"):
            os.sync()
            readers = [
                side(
                    f"fast_file, read_workers {workers}",
                    "fast_file",
                    {"file_storage_path": theirs_at, "read_workers": workers},
                    theirs.keys,
                )
                for workers in READ_WORKERS
            ]
            ratios["sglang_get_file"] = compare("Get of 1 GiB, warm", Side.get_s, ours, readers)
        return ratios


if __name__ == "__main__":
    misses_and_hits.main(measure)
