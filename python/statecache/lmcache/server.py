"""The L2 adapter of `lmcache server`."""

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryLayoutDesc, MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.platform import create_event_notifier

import statecache

from .._guard import log
from ._layouts import MemoryObject, Shapes
from ._store import Chunk, ChunkStore, block_key

__all__ = ["StatecacheL2Adapter"]

_THREADS_OF_A_KIND = 2


class _Tasks:
    """The tasks of one kind. LMCache waits for each without a limit, so each ends with a result."""

    def __init__(self, kind: str) -> None:
        self.notifier = create_event_notifier()
        self._threads = ThreadPoolExecutor(_THREADS_OF_A_KIND, f"statecache-{kind}")
        self._results: dict[int, Any] = {}

    def submit(self, task: int, work: Callable[[], Any], failure: Any) -> int:
        def run() -> None:
            try:
                self._results[task] = work()
            except Exception:
                log.exception("statecache: a task failed")
                self._results[task] = failure
            self.notifier.notify()

        self._threads.submit(run)
        return task

    def pop(self, task: int) -> Any:
        return self._results.pop(task, None)

    def pop_all(self) -> dict[int, Any]:
        return {task: self._results.pop(task) for task in list(self._results)}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.notifier.close()


@dataclass
class _Lock:
    """One lease for all the requests that have locked a key, since an unlock doesn't say whose it is."""

    chunk: Chunk
    hit: statecache.Hit
    holders: int = 0


class StatecacheL2Adapter(L2AdapterInterface):
    """Keeps LMCache's chunks in a statecache daemon, which also evicts them."""

    def __init__(self, adapter_params: Mapping[str, Any], **_: object) -> None:
        super().__init__()
        self._store = ChunkStore(adapter_params, "adapter_params", ["lora", "media_uuid"])
        self._task_ids = itertools.count()
        self._stores, self._lookups, self._loads = _Tasks("store"), _Tasks("lookup"), _Tasks("load")
        self._mutex = threading.Lock()
        self._locks: dict[ObjectKey, _Lock] = {}

    def get_store_event_fd(self) -> int:
        return int(self._stores.notifier.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.notifier.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.notifier.fileno())

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObject]) -> int:
        return self._stores.submit(
            next(self._task_ids), lambda: self._write(keys, objects), L2StoreResult(False, 0)
        )

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.pop_all()

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: dict[int, MemoryLayoutDesc]
    ) -> int:
        return self._lookups.submit(
            next(self._task_ids), lambda: self._lock(keys, group_layout_descs), Bitmap(len(keys))
        )

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.pop(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        with self._mutex:
            for key in keys:
                if lock := self._locks.get(key):
                    lock.holders -= 1
                    if lock.holders == 0:
                        self._locks.pop(key).hit.release()
            self._store.outcomes.note_unlock(set(keys), self._locks.__contains__)

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObject]) -> int:
        return self._loads.submit(next(self._task_ids), lambda: self._read(keys, objects), Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.pop(task_id)

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(
            MemorySegment.STORAGE, MemoryResidency.REMOTE if self._shared else MemoryResidency.LOCAL
        )

    def report_status(self) -> dict[str, Any]:
        # An absent daemon only costs hits, which is no reason to restart the server.
        return {"is_healthy": True, "type": type(self).__name__, "locked_keys": len(self._locks)}

    def close(self) -> None:
        # This waits for the tasks that run, since LMCache frees their memory next.
        for tasks in (self._lookups, self._loads, self._stores):
            tasks.close()
        self._store.close()
        with self._mutex:
            while self._locks:
                self._locks.popitem()[1].hit.release()

    def _chunk(self, key: ObjectKey, shapes: Shapes = (), dtypes: Sequence[Any] = ()) -> Chunk:
        layout = self._store.layout(key.model_name, shapes, dtypes)
        return Chunk(layout, block_key("server", *_sequence(key), key.chunk_hash.hex()), key.cache_salt)

    def _chunks(self, keys: list[ObjectKey], objects: list[MemoryObject]) -> list[Chunk]:
        pairs = zip(keys, objects, strict=True)
        return [self._chunk(key, memory.get_shapes(), memory.get_dtypes()) for key, memory in pairs]

    def _write(self, keys: list[ObjectKey], objects: list[MemoryObject]) -> L2StoreResult:
        sent_bytes = self._store.write(self._chunks(keys, objects), objects, [*map(_sequence, keys)])
        return L2StoreResult(sent_bytes is not None, sent_bytes or 0)

    def _lock(self, keys: list[ObjectKey], layouts: dict[int, MemoryLayoutDesc]) -> Bitmap:
        unknown = MemoryLayoutDesc([], [])
        described = [(key, layouts.get(key.object_group_id, unknown)) for key in keys]
        chunks = as_described = [self._chunk(key, layout.shapes, layout.dtypes) for key, layout in described]
        hits = self._store.lease(chunks)
        if not any(hits):
            # Under a serde, a lookup still describes the chunks as they were before it.
            chunks = [self._chunk(key) for key in keys]
            hits = self._store.lease(chunks)
        with self._mutex:
            for key, chunk, hit in zip(keys, chunks, hits, strict=True):
                if hit is not None:
                    lock = self._locks.setdefault(key, _Lock(chunk, hit))
                    lock.holders += 1
                    if lock.hit is not hit:
                        hit.release()
        found = [hit is not None for hit in hits]
        if keys:
            self._note_lookup(keys, as_described, found)
        return _bitmap(found)

    def _note_lookup(self, keys: list[ObjectKey], chunks: list[Chunk], found: list[bool]) -> None:
        """A lookup has the keys of every rank and group, which cover the same tokens. The first count."""
        first, layout = _sequence(keys[0]), chunks[0].layout
        if not (tokens := layout.chunk_tokens):
            return
        places = [place for place, key in enumerate(keys) if _sequence(key) == first]
        self._store.probe([chunks[place] for place in places if not found[place]], counts_losses=True)
        self._store.outcomes.note_lookup(
            layout.manifest,
            [keys[place] for place in places],
            [tokens * found[place] for place in places],
            tokens,
        )

    def _read(self, keys: list[ObjectKey], objects: list[MemoryObject]) -> Bitmap:
        chunks = self._chunks(keys, objects)
        with self._mutex:
            locks = [self._locks.get(key) for key in keys]
        hits = [
            lock.hit if lock and lock.chunk.layout.manifest == chunk.layout.manifest else None
            for lock, chunk in zip(locks, chunks, strict=True)
        ]
        began = time.monotonic()
        filled = self._store.read(chunks, hits, objects)
        self._store.outcomes.note_load(
            set(keys), set(itertools.compress(keys, filled)), time.monotonic() - began
        )
        return _bitmap(filled)


def _sequence(key: ObjectKey) -> tuple[object, ...]:
    """All of a key but its hash. The rank has the world size packed into it."""
    return key.model_name, key.kv_rank, key.object_group_id, key.cache_salt


def _bitmap(bits: Sequence[bool]) -> Bitmap:
    bitmap = Bitmap(len(bits))
    for index in itertools.compress(itertools.count(), bits):
        bitmap.set(index)
    return bitmap
