"""The remote storage plug-in of LMCache's in-process mode."""

import asyncio
import builtins
import itertools
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lmcache.inprocess.v1.storage_backend.connector import (
    ConnectorAdapter,
    ConnectorContext,
    extract_plugin_type,
)
from lmcache.inprocess.v1.storage_backend.connector.base_connector import RemoteConnector
from lmcache.utils import CacheEngineKey
from lmcache.v1.exceptions import IrrecoverableException

import statecache

from ._layouts import MemoryObject
from ._store import Chunk, ChunkStore, block_key

__all__ = ["StatecacheAdapter"]

_SCHEME = "plugin://"
_THREADS_OF_A_KIND = 2


class StatecacheAdapter(ConnectorAdapter):
    """Serves the plug-in named `statecache`, and those named `statecache.INSTANCE`."""

    def can_parse(self, url: str) -> bool:
        return url.startswith(_SCHEME) and bool(
            extract_plugin_type(url.removeprefix(_SCHEME)) == "statecache"
        )

    def create_connector(self, context: ConnectorContext) -> RemoteConnector:
        section = f"remote_storage_plugin.{context.url.removeprefix(_SCHEME)}"
        try:
            _refuse_unsupported(context.config)
            store = ChunkStore(
                _options(context.config, section), section, ["lora", "media_uuid", "cache_salt"]
            )
            return _Connector(context, store)
        except statecache.InvalidArgumentError as error:
            # LMCache would take any other exception for an outage, and try again for ever.
            raise IrrecoverableException(f"statecache: {error}") from error


def _refuse_unsupported(config: Any) -> None:
    if (vllm := sys.modules.get("vllm.config")) and getattr(
        vllm.get_current_vllm_config_or_none(), "lora_config", None
    ):
        raise statecache.InvalidArgumentError(
            "vLLM runs with --enable-lora, and LMCache's keys hold no adapter; "
            "use the connector statecache.vllm"
        )
    if config.pre_caching_hash_algorithm == "builtin":
        raise statecache.InvalidArgumentError(
            "pre_caching_hash_algorithm is 'builtin', under which two prompts can have one key; "
            "use sha256_cbor"
        )
    if config.use_layerwise:
        raise statecache.InvalidArgumentError(
            "use_layerwise isn't supported: LMCache can't recompute a layer that fails to load"
        )
    if config.remote_serde != "naive":
        raise statecache.InvalidArgumentError(
            f"remote_serde is {config.remote_serde!r}, expected 'naive'; the option storage quantizes"
        )


def _options(config: Any, section: str) -> dict[str, Any]:
    plugins = [f"remote_storage_plugin.{name}." for name in config.remote_storage_plugins]
    instances = tuple(plugin for plugin in plugins if len(plugin) > len(section) + 1)
    options = {
        key.removeprefix(f"{section}."): value
        for key, value in config.extra_config.items()
        if key.startswith(f"{section}.") and not key.startswith(instances)
    }
    return {key: value for key, value in options.items() if key not in ("module_path", "class_name")}


class _Connector(RemoteConnector):
    """Whatever waits runs in a thread, which holds a reference to each memory object until it is done."""

    def __init__(self, context: ConnectorContext, store: ChunkStore) -> None:
        super().__init__(context.config, context.metadata)
        self._metadata = context.metadata
        self._allocator = None if context.metadata.role == "scheduler" else context.local_cpu_backend
        self._store = store
        self._is_counted = context.metadata.worker_id == 0  # every rank has the same tokens
        self._lookups, self._gets, self._puts = (
            ThreadPoolExecutor(_THREADS_OF_A_KIND, f"statecache-{kind}") for kind in ("lookup", "get", "put")
        )

    def support_batched_contains(self) -> bool:
        return True

    def support_batched_get(self) -> bool:
        return True

    def support_batched_put(self) -> bool:
        return True

    def batched_contains(self, keys: Sequence[CacheEngineKey]) -> int:
        chunks = self._chunks(keys)
        is_counted = self._is_counted and bool(chunks) and not _is_part_of_a_load()
        found = self._store.probe(chunks, counts_losses=is_counted)
        # The scheduler's process sees no load, so it leaves a hit to the worker's.
        if is_counted and (self._allocator is not None or not found[0]):
            layout = chunks[0].layout
            self._store.outcomes.note_lookup(
                layout.manifest, [chunk.key for chunk in chunks], found, layout.chunk_tokens
            )
        return len([*itertools.takewhile(bool, found)])

    def exists_sync(self, key: CacheEngineKey) -> bool:
        return self._store.probe(self._chunks([key]))[0] > 0

    async def batched_async_contains(
        self, lookup_id: str, keys: Sequence[CacheEngineKey], pin: bool = False
    ) -> int:
        return await asyncio.wrap_future(self._lookups.submit(self.batched_contains, keys))

    async def exists(self, key: CacheEngineKey) -> bool:
        return await asyncio.wrap_future(self._lookups.submit(self.exists_sync, key))

    async def batched_get(self, keys: Sequence[CacheEngineKey]) -> builtins.list[MemoryObject | None]:
        found = await self.batched_get_non_blocking("", keys)
        return found + [None] * (len(keys) - len(found))

    async def batched_get_non_blocking(
        self, lookup_id: str, keys: Sequence[CacheEngineKey]
    ) -> builtins.list[MemoryObject]:
        fetch = self._gets.submit(self._fetch_prefix, keys)
        try:
            return await asyncio.wrap_future(fetch)
        except asyncio.CancelledError:
            fetch.add_done_callback(_drop_fetched)
            raise

    async def get(self, key: CacheEngineKey) -> MemoryObject | None:
        return (await self.batched_get([key]))[0]

    async def batched_put(self, keys: Sequence[CacheEngineKey], memory_objs: Sequence[MemoryObject]) -> None:
        chunks, sources = self._chunks(keys), tuple(memory_objs)
        # The caller drops its own references as soon as this is cancelled.
        write = self._puts.submit(self._store.write, chunks, sources, [None] * len(chunks))
        for source in sources:
            source.ref_count_up()
        write.add_done_callback(lambda _: _drop(sources))
        await asyncio.wrap_future(write)

    async def put(self, key: CacheEngineKey, memory_obj: MemoryObject) -> None:
        await self.batched_put([key], [memory_obj])

    def remove_sync(self, key: CacheEngineKey) -> bool:
        return False

    async def list(self) -> builtins.list[str]:
        raise NotImplementedError("statecache keeps only digests of LMCache's keys")

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        for threads in (self._lookups, self._gets, self._puts):
            threads.shutdown()
        self._store.close()

    def _chunks(self, keys: Sequence[CacheEngineKey]) -> builtins.list[Chunk]:
        # The shapes change once the engine has registered its cache, so they aren't kept.
        shapes, dtypes = self._metadata.get_shapes(), self._metadata.get_dtypes()
        return [Chunk(self._store.layout(key.model_name, shapes, dtypes), _block_key(key)) for key in keys]

    def _fetch_prefix(self, keys: Sequence[CacheEngineKey]) -> builtins.list[MemoryObject]:
        """The chunks before the first that is missing, unreadable or without room. No later one is of use."""
        if self._allocator is None:
            return []
        began, chunks = time.monotonic(), self._chunks(keys)
        hits = self._store.lease(chunks)
        targets: builtins.list[MemoryObject] = []
        filled = 0
        try:
            for hit in hits:
                target = hit and self._allocator.allocate(
                    self._metadata.get_shapes(hit.tokens),
                    self._metadata.get_dtypes(),
                    self.meta_fmt,
                    busy_loop=False,
                )
                if target is None:
                    break
                targets.append(target)
            count = len(targets)
            filled = sum(itertools.takewhile(bool, self._store.read(chunks[:count], hits[:count], targets)))
            return targets[:filled]
        finally:
            _drop(targets[filled:])
            for held in filter(None, hits):
                held.release()
            if self._is_counted and chunks:
                self._note_load(
                    chunks, [hit.tokens for hit in hits[:filled] if hit], time.monotonic() - began
                )

    def _note_load(self, chunks: Sequence[Chunk], filled_tokens: Sequence[int], seconds: float) -> None:
        keys, layout = [chunk.key for chunk in chunks], chunks[0].layout
        if not self._store.outcomes.note_load(set(keys), set(keys[: len(filled_tokens)]), seconds):
            restored = sum(filled_tokens)
            missed = (len(keys) - len(filled_tokens)) * layout.chunk_tokens
            outcome = statecache.Outcome(
                prompt_tokens=restored + missed, restored_tokens=restored, restore_seconds=seconds
            )
            self._store.report(layout.manifest, outcome)


def _is_part_of_a_load() -> bool:
    """Before it loads a request's chunks, LMCache may ask again which back end has them."""
    return any(
        frame.f_code.co_name == "get_block_mapping" for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _block_key(key: CacheEngineKey) -> bytes:
    place = key.world_size, key.worker_id, getattr(key, "layer_id", None)
    return block_key("inprocess", key.model_name, *place, str(key.dtype), key.tags, key.chunk_hash_hex)


def _drop(objects: Iterable[MemoryObject]) -> None:
    for memory in objects:
        memory.ref_count_down()


def _drop_fetched(fetch: Future[list[MemoryObject]]) -> None:
    if not fetch.cancelled() and fetch.exception() is None:
        _drop(fetch.result())
