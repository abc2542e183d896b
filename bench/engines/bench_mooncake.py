"""Puts and gets of an 8B-class model's pages beside Mooncake Store, through both Python clients."""

import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import misses_and_hits
import mooncake_store
import numpy as np

import statecache

PAGE_TOKENS = 16
TOKEN_VALUES = 32 * 2 * 8 * 128
PAGES = 512  # 1 GiB
MANIFEST = statecache.Manifest(
    {
        "version": 1,
        "identity": {"weights": "bench"},
        "block_tokens": PAGE_TOKENS,
        "tensors": [
            {"name": "page", "role": "rows", "dtype": "f16", "shape": ["prefix_tokens", TOKEN_VALUES]}
        ],
    }
)
TCP_ADDRESS = "127.0.0.1:7420"  # the network namespace is ours alone
ROUNDS = 5
# Each side gets its best of these, as (pages in a call, threads that call).
BATCHINGS = [(pages, threads) for pages in (8, 32, 128) for threads in (1, 2, 4)]

Batching = tuple[int, int]


class Pages:
    """Values to store, and touched buffers to read them into."""

    def __init__(self) -> None:
        random = np.random.default_rng(1)
        self.values = np.empty((PAGES, PAGE_TOKENS, TOKEN_VALUES), "f2")
        table = random.standard_normal(1 << 16).astype("f2")
        for page in self.values:
            table.take(random.integers(0, 1 << 16, page.shape, "u2"), out=page)
        self.buffers = np.ones_like(self.values)


class Store(Protocol):
    def make_room(self) -> None: ...
    def put(self, keys: list[str], pages: Any) -> None: ...
    def get(self, keys: list[str], pages: Any) -> None: ...


class Mooncake:
    def __init__(self, client: Any, pages: Pages) -> None:
        self._client = client
        for array in (pages.values, pages.buffers):
            client.register_buffer(array.ctypes.data, array.nbytes)

    def make_room(self) -> None:
        """So it never has to evict, and reuses memory that it has touched."""
        self._client.remove_all(True)

    def put(self, keys: list[str], pages: Any) -> None:
        self._call(self._client.batch_put_from, keys, pages)

    def get(self, keys: list[str], pages: Any) -> None:
        self._call(self._client.batch_get_into, keys, pages)

    def _call(self, call: Any, keys: list[str], pages: Any) -> None:
        address, size = pages.ctypes.data, pages[0].nbytes
        if (
            status := min(call(keys, list(range(address, address + pages.nbytes, size)), [size] * len(keys)))
        ) < 0:
            raise RuntimeError(f"Mooncake failed with {status}")


class Statecache:
    def __init__(self, daemon: statecache.Daemon, address: str) -> None:
        self._admin = daemon.admin
        self._client = statecache.Client(address)

    def make_room(self) -> None:
        """It stays full, and only finishes its writing."""
        self._admin.flush()

    def put(self, keys: list[str], pages: Any) -> None:
        chain = zip(keys, pages, ["", *keys], strict=False)
        blocks = [
            statecache.KeyedBlock(key, PAGE_TOKENS, {"page": page}, parent) for key, page, parent in chain
        ]
        self._client.put_blocks(MANIFEST, blocks)

    def get(self, keys: list[str], pages: Any) -> None:
        hits = self._client.get_blocks(MANIFEST, keys)
        self._client.read_blocks((hit, {"page": page}) for hit, page in zip(hits, pages, strict=True))
        for hit in hits:
            hit.release()


_RUNS = itertools.count()


@dataclass
class Side:
    label: str
    store: Store
    pages: Pages
    keys: list[str] | None = None  # of its last put

    def put_s(self, batching: Batching) -> float:
        self.store.make_room()
        run = next(_RUNS)
        self.keys = [f"{run}-{page}" for page in range(PAGES)]
        return self._time(self.store.put, self.pages.values, batching)

    def checked_put_s(self, batching: Batching) -> float:
        seconds = self.put_s(batching)
        self.get_s(batching)
        return seconds

    def get_s(self, batching: Batching) -> float:
        self.pages.buffers.view("u8").fill(0)
        seconds = self._time(self.store.get, self.pages.buffers, batching)
        if not np.array_equal(self.pages.values.view("u8"), self.pages.buffers.view("u8")):
            raise RuntimeError(f"{self.label} gave wrong bytes")
        return seconds

    def _time(self, call: Callable[[list[str], Any], None], array: Any, batching: Batching) -> float:
        size, threads = batching
        keys = self.keys or []
        starts = range(0, PAGES, size)
        with ThreadPoolExecutor(threads) as pool:
            started = time.perf_counter()
            list(
                pool.map(lambda first: call(keys[first : first + size], array[first : first + size]), starts)
            )
            return time.perf_counter() - started


Run = Callable[[Side, Batching], float]


def compare(title: str, trial: Run, run: Run, baseline: Side, sides: dict[str, Side]) -> dict[str, float]:
    """`sides` has each by the name of its ratio."""
    everyone = [baseline, *sides.values()]
    best = [min((trial(side, batching), batching) for batching in BATCHINGS)[1] for side in everyone]
    rounds = [[run(*each) for each in zip(everyone, best, strict=True)] for _ in range(ROUNDS)]
    print(f"{title:<40}{'GB/s':>7}{'spread':>17}")
    medians = []
    for side, (size, threads), seconds in zip(everyone, best, zip(*rounds, strict=True), strict=True):
        rates = [side.pages.values.nbytes / each / 1e9 for each in seconds]
        medians.append(statistics.median(rates))
        label, spread = f"{side.label}, {size} pages x {threads}", f"{min(rates):.2f} to {max(rates):.2f}"
        print(f"  {label:<38}{medians[-1]:>7.2f}{spread:>17}", flush=True)
    return {name: rate / medians[0] for name, rate in zip(sides, medians[1:], strict=True)}


def measure(only: str | None) -> dict[str, float]:
    pages = Pages()
    with contextlib.ExitStack() as stack:

        def full_store(label: str, parent: str | None, **settings: str) -> tuple[statecache.Daemon, Side]:
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir=parent))
            # Nothing is read twice, so the default policy might give up a run's own puts.
            daemon = stack.enter_context(
                statecache.Daemon(directory, capacity="2GiB", eviction="lru", start_timeout=60, **settings)
            )
            side = Side(label, Statecache(daemon, daemon.address), pages)
            while not daemon.admin.stats()["evicted_files"]:
                side.put_s(BATCHINGS[0])
            return daemon, side

        theirs = Side("Mooncake", Mooncake(stack.enter_context(mooncake_store.started()), pages), pages)
        theirs.put_s(BATCHINGS[0])
        daemon, in_memory = full_store("tmpfs", "/dev/shm", listen=TCP_ADDRESS, allow_insecure_listen="true")
        _, on_disk = full_store("disk", None)

        def wanted(**sides: Side) -> dict[str, Side]:
            return {name: side for name, side in sides.items() if only in (None, name)}

        ratios: dict[str, float] = {}
        if sides := wanted(put_mooncake=in_memory, put_disk_mooncake=on_disk):
            ratios |= compare("Put of 1 GiB, full store", Side.put_s, Side.checked_put_s, theirs, sides)
        on_disk.store.make_room()
        over_tcp = Side("tmpfs, TCP", Statecache(daemon, TCP_ADDRESS), pages, in_memory.keys)
        if sides := wanted(get_mooncake=in_memory, tcp_mooncake=over_tcp, get_disk_mooncake=on_disk):
            ratios |= compare("Get of 1 GiB", Side.get_s, Side.get_s, theirs, sides)
        return ratios


if __name__ == "__main__":
    misses_and_hits.main(measure)
