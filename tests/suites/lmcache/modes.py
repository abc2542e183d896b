"""LMCache's two modes, configured as a user would. This runs in a child process.

Each stores chunks of bytes, and gives back the prefix of them that it can retrieve without its own memory.
"""

import itertools
import json
import time
from pathlib import Path

import torch
from engine_support import wait_until

_instances = itertools.count()


def _bytes(memory):
    return memory.byte_array.cast("B")


class Server:
    """The storage manager of `lmcache server`."""

    def __init__(self, options, shapes, dtypes, **adapter):
        from lmcache.v1.distributed import api, config, storage_manager

        adapter |= {"type": "plugin", "module_path": "statecache.lmcache.server"}
        adapter |= {"class_name": "StatecacheL2Adapter", "adapter_params": options}
        flags = ["--l1-size-gb", "0.05", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        self.api = api
        self.layout = api.MemoryLayoutDesc(
            [*map(torch.Size, shapes)], [getattr(torch, name) for name in dtypes]
        )
        self.manager = storage_manager.StorageManager(
            config.parse_args([*flags, "--l2-adapter", json.dumps(adapter)])
        )

    def _keys(self, count, model="model", rank=0, world_size=2, salt="", group=0):
        kv_rank = self.api.ObjectKey.ComputeKVRank(world_size, rank, world_size, rank)
        return [self.api.ObjectKey(index.to_bytes(32), model, kv_rank, group, salt) for index in range(count)]

    def store(self, chunks, **key):
        from lmcache.v1.distributed.storage_manager import l1_owners_of

        keys = self._keys(len(chunks), **key)
        objects = self.manager.reserve_write(keys, self.layout)
        for each, chunk in zip(keys, chunks, strict=True):
            _bytes(objects[each])[:] = chunk
        self.manager.finish_write(keys, l1_owners_of(objects))

    def retrieve(self, chunks, **key):
        self.settle()
        keys = self._keys(len(chunks), **key)
        row = self.api.GroupedObjectKeys(keys, keys[0].object_group_id, self.layout)
        handle = self.manager.submit_prefetch_task(self.api.PrefetchTaskSpec([row]))
        assert self.manager.wait_prefetch_status(handle, 30)
        result = self.manager.query_prefetch_status(handle)
        assert result.l1_hit_count == 0
        found = keys[: result.l2_hit_count]
        if not found:
            return []
        with self.manager.read_prefetched_results(found, result.l1_owners) as objects:
            retrieved = [bytes(_bytes(memory)) for memory in objects]
        self.manager.finish_read_prefetched(found, l1_owners=result.l1_owners)
        return retrieved

    def settle(self):
        wait_until(lambda: self.manager.clear() or self.manager.get_l1_usage()[0] == 0)

    def leases_as_two_requests_unlock(self, admin_socket, count):
        import statecache

        ((_, adapter),) = self.manager.l2_adapters()
        keys, admin = self._keys(count), statecache.Admin(admin_socket)
        for _ in range(2):
            task = adapter.submit_lookup_and_lock_task(keys, {0: self.layout})
            wait_until(lambda task=task: adapter.query_lookup_and_lock_result(task) is not None)
        leases = []
        for _ in range(2):
            adapter.submit_unlock(keys)
            time.sleep(0.3)  # a release doesn't wait for the daemon
            leases.append(admin.stats()["leases"])
        return leases

    def close(self):
        self.manager.close()


class _Device:
    """Stands where the copies to and from a GPU do: this mode has none for the CPU."""

    def batched_from_gpu(self, objects, starts, ends, chunks, **_):
        for memory, chunk in zip(objects, chunks, strict=True):
            _bytes(memory)[:] = chunk

    def batched_to_gpu(self, objects, starts, ends, chunks, **_):
        assert [memory.get_num_tokens() for memory in objects] == [
            b - a for a, b in zip(starts, ends, strict=True)
        ]
        chunks.extend(bytes(_bytes(memory)) for memory in objects)


class InProcess:
    """The engine of the in-process mode. It keeps no chunk in memory."""

    def __init__(self, options, shapes, dtypes, **settings):
        plugin = {"module_path": "statecache.lmcache.inprocess", "class_name": "StatecacheAdapter"} | options
        ((planes, layers, self.chunk_tokens, width),), self.dtype = shapes, getattr(torch, dtypes[0])
        self.kv_shape = (layers, planes, self.chunk_tokens, 1, width)
        self.token_bytes = planes * layers * width * self.dtype.itemsize
        self.settings = {
            "chunk_size": self.chunk_tokens,
            "local_cpu": False,
            "max_local_cpu_size": 0.05,
            "save_unfull_chunk": True,
            "pre_caching_hash_algorithm": "sha256_cbor",
            "remote_storage_plugins": ["statecache"],
            "extra_config": {
                f"remote_storage_plugin.statecache.{key}": value for key, value in plugin.items()
            },
        } | settings
        self.settings["extra_config"]["save_only_first_rank"] = False  # MLA's default, which needs a GPU
        self.engines = {}

    def _config(self):
        from lmcache.inprocess.v1.config import LMCacheEngineConfig

        path = Path("lmcache.yaml")
        path.write_text(json.dumps(self.settings))
        return LMCacheEngineConfig.from_file(str(path))

    def _metadata(self, model="model", rank=0, world_size=2, role="worker"):
        from lmcache.inprocess.v1.metadata import LMCacheMetadata

        place = world_size, world_size, rank, rank
        is_mla = self.kv_shape[1] == 1
        return LMCacheMetadata(
            model, *place, self.dtype, self.kv_shape, is_mla, role, chunk_size=self.chunk_tokens
        )

    def _engine(self, **key):
        from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder

        if str(key) not in self.engines:
            name = f"engine-{next(_instances)}"
            engine = LMCacheEngineBuilder.get_or_create(
                name, self._config(), self._metadata(**key), _Device(), None, None
            )
            engine.post_init()
            self.engines[str(key)] = engine
        return self.engines[str(key)]

    def _tokens(self, chunks):
        return list(range(sum(map(len, chunks)) // self.token_bytes))

    def store(self, chunks, salt="", **key):
        self._engine(**key).store(
            self._tokens(chunks), chunks=chunks, request_configs={"lmcache.tag.user": salt}
        )

    def retrieve(self, chunks, salt="", **key):
        engine, tokens, retrieved = self._engine(**key), self._tokens(chunks), []
        tags = {"lmcache.tag.user": salt}
        promised = engine.lookup(tokens, request_configs=tags)
        mask = engine.retrieve(tokens, chunks=retrieved, request_configs=tags)
        assert promised >= mask.sum() == len(self._tokens(retrieved))
        return retrieved

    def settle(self):
        for engine in self.engines.values():
            allocator = engine.storage_manager.storage_backends["LocalCPUBackend"].memory_allocator
            wait_until(lambda allocator=allocator: allocator.pin_allocator.num_active_allocations == 0)

    def connect(self, role="worker"):
        from lmcache.inprocess.v1.storage_backend.connector import CreateConnector

        return CreateConnector("plugin://statecache", None, None, self._config(), self._metadata(role=role))

    def connect_under_vllm_with_lora(self):
        from vllm.config import DeviceConfig, LoRAConfig, VllmConfig, set_current_vllm_config

        config = VllmConfig(device_config=DeviceConfig("cpu"))
        config.lora_config = LoRAConfig()
        with set_current_vllm_config(config):
            self.connect()

    def _keys(self, chunks):
        found = self._engine().token_database.process_tokens(
            self._tokens(chunks), request_configs={"lmcache.tag.user": ""}
        )
        return [key for _, _, key in found]

    def as_scheduler(self, chunks):
        import asyncio

        connector, keys = self.connect("scheduler"), self._keys(chunks)
        return connector.batched_contains(keys), asyncio.run(connector.get(keys[0]))

    def cancel_a_get(self, chunks):
        """Cancels a get once it has its buffers. Gives how many of them the allocator then still lends."""
        import asyncio
        import threading

        backends = self._engine().storage_manager.storage_backends
        remote, local = backends["RemoteBackend-statecache"], backends["LocalCPUBackend"]
        allocate, kept, allocated, resume = local.allocate, [], threading.Event(), threading.Event()

        def pause_after_last(*arguments, **keywords):
            kept.append(allocate(*arguments, **keywords))  # a reference, so that no finalizer hides a leak
            if len(kept) == len(chunks):
                allocated.set()
                resume.wait(30)
            return kept[-1]

        local.allocate = pause_after_last
        get = asyncio.run_coroutine_threadsafe(remote.connection.batched_get(self._keys(chunks)), remote.loop)
        assert allocated.wait(30)
        get.cancel()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.1), remote.loop).result(10)
        lent = local.memory_allocator.pin_allocator.num_active_allocations
        resume.set()
        self.settle()
        del local.allocate
        return lent

    def close(self):
        for engine in self.engines.values():
            engine.close()


_opened = None


def call(name, arguments, keywords):
    global _opened
    if name in ("Server", "InProcess"):
        if _opened is not None:
            _opened, last = None, _opened
            last.close()
        _opened = globals()[name](*arguments, **keywords)
        return None
    return getattr(_opened, name)(*arguments, **keywords)
