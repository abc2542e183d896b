"""SGLang's real host pools and controller, in the shapes of the models that a CPU can't run."""

import contextlib
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache import device_pool_info as infos
from sglang.srt.mem_cache.deepseek_v4_buffer_info import DSV4StateBufferInfo
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import (
    DeepSeekV4PagedHostPool,
    DeepSeekV4StateHostPool,
    LogicalHostPool,
)
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.utils import get_hash_str
from sglang_pools import dense_pools, host_pool_of

PAGE = 16
PAGES = 32
SHAPE = (3, 2, 32)


def dense(layout, **more):
    return dense_pools(PAGES, PAGE, layout, SHAPE, **more)


def latent(layout):
    device = MLATokenToKVPool(PAGE, PAGE, torch.bfloat16, 64, 32, 3, "cpu", False)
    return device, host_pool_of(device, MLATokenToKVPoolHost, PAGES, layout, target_layer_num=3)


def mamba(layout, side_states=()):
    conv = (torch.zeros(2, PAGES, 24, 3, dtype=torch.bfloat16),)
    info = infos.MambaStateBufferInfo(
        temporal=torch.zeros(2, PAGES, 4, 8, 8), conv=conv, extra_checkpoint_buffers=side_states
    )
    return MambaPoolHost(info, 1.0, 0, device_capacity=PAGES, pin_memory=False, layout=layout)


def indexer(layout):
    keys = tuple(torch.zeros(2, PAGE * 132, dtype=torch.uint8) for _ in range(2))
    info = infos.IndexKeyBufferInfo(
        page_size=PAGE,
        buffers=keys,
        compress_ratio=1,
        key_layout=infos.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES,
    )
    return DSAIndexerPoolHost(
        info,
        layer_mapping={0: 0, 1: 1},
        target_device_layer_num=2,
        num_host_pages=PAGES,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.uint8,
        pin_memory=False,
    )


def compressed(name, layout, page_bytes):
    buffers = [torch.zeros(2, page_bytes, dtype=torch.uint8) for _ in range(2)]
    return DeepSeekV4PagedHostPool(name, buffers, page_bytes, PAGES, PAGE, layout, pin_memory=False)


def compressor_state(name, layout):
    rings = [
        DSV4StateBufferInfo(pages=torch.zeros(2, 256, dtype=torch.uint8), ring_size=8, dtype=torch.float32)
    ] * 2
    return DeepSeekV4StateHostPool(name, rings, PAGES, PAGE, layout, pin_memory=False)


class UnknownPool(MHATokenToKVPoolHost):
    pass


@dataclass
class Side:
    pool: object
    window: int = 0  # the trailing pages that a hit needs; 0 for all, at the slots of the main pool


def stack_of(family, layout):
    """The device's pool, the host's main one, and its side pools by name."""
    device, main = latent(layout) if family in ("mla", "dsa", "mla+mamba", "deepseek_v4") else dense(layout)
    sides = {}
    if family == "fp8":
        device, main = dense(layout, dtype=torch.float8_e4m3fn)
    elif family == "unknown":
        main = host_pool_of(device, UnknownPool, PAGES, layout)
    elif family == "window":
        sides = {PoolName.SWA: Side(dense(layout)[1], 2)}
    elif family == "draft":
        sides = {PoolName.DRAFT: Side(dense(layout)[1])}
    elif family == "dsa":
        sides = {PoolName.INDEXER: Side(indexer(layout))}
    elif family == "mamba":
        sides = {PoolName.MAMBA: Side(mamba(layout), 1)}
    elif family == "mla+mamba":
        sides = {PoolName.MAMBA: Side(mamba(layout, (torch.zeros(PAGES, 5, dtype=torch.int64),)), 1)}
    elif family == "deepseek_v4":
        main = LogicalHostPool(PAGES * PAGE, PAGE, layout)
        sides = {
            PoolName.SWA: Side(compressed("swa", layout, 1168), 2),
            PoolName.DEEPSEEK_V4_C4: Side(compressed("c4", layout, 2336)),
            PoolName.DEEPSEEK_V4_C128: Side(compressed("c128", layout, 73)),
            PoolName.DEEPSEEK_V4_C4_STATE: Side(compressor_state("c4_state", layout), 2),
        }
    return device, main, sides


def slots_of(pool, pages):
    return (torch.tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()


def fill(pool, pages, seed):
    """With bytes that are no NaN in any dtype."""
    random = torch.Generator().manual_seed(seed)
    for page in pages:
        blank = pool.get_dummy_flat_data_page()
        content = torch.randint(0, 100, (blank.nbytes,), dtype=torch.uint8, generator=random)
        pool.set_from_flat_data_page(page * pool.page_size, content.view(blank.dtype))


def content(pool, pages):
    return [pool.get_data_page(page * pool.page_size).view(torch.uint8).numpy().tobytes() for page in pages]


class Controller(contextlib.AbstractContextManager):
    """Drives SGLang's controller, with its threads, as the radix cache does."""

    def __init__(self, family, layout, backend, extra_config):
        device, self.main, self.sides = stack_of(family, layout)
        self.pools = {PoolName.KV: self.main} | {name: side.pool for name, side in self.sides.items()}
        entries = [
            PoolEntry(name, pool, device, int, name == PoolName.KV) for name, pool in self.pools.items()
        ]
        self.theirs = HybridCacheController(
            SimpleNamespace(get_kvcache=lambda: device),
            HostPoolGroup(entries),
            PAGE,
            None,
            threading.Event(),
            io_backend="direct",
            storage_backend=backend,
            prefetch_threshold=PAGE,
            model_name="model",
            storage_backend_extra_config=extra_config,
        )

    def __exit__(self, *_):
        self.theirs.detach_storage_backend()

    def _transfers(self, keys, pages):
        return [
            PoolTransfer(
                name,
                host_indices=slots_of(side.pool, pages[-side.window :]),
                keys=keys[-side.window :],
                hit_policy=PoolHitPolicy.TRAILING_PAGES,
            )
            if side.window
            else PoolTransfer(name, indices_from_pool=PoolName.KV)
            for name, side in self.sides.items()
        ] or None

    def store(self, tokens, first_page, pages, seed):
        """One node of the tree, from those pages of the pools. Gives the tokens that were stored."""
        for pool in self.pools.values():
            fill(pool, pages, seed)
        keys = get_hash_str(tokens, page_size=PAGE)
        own = keys[first_page : first_page + len(pages)]
        self.theirs.write_storage(
            slots_of(self.main, pages), tokens, own, keys[:first_page], self._transfers(own, pages)
        )
        return self.theirs.ack_backup_queue.get(timeout=30).completed_tokens

    def restore(self, tokens):
        """The hit's tokens, its pages by pool, and what each pool has in the pages that it was read into."""
        pages = [*range(PAGES - 1, PAGES - 1 - len(tokens) // PAGE, -1)]
        for pool in self.pools.values():
            fill(pool, range(PAGES), 0)
        transfers = self._transfers(get_hash_str(tokens, page_size=PAGE), pages)
        self.theirs.prefetch(SimpleNamespace(rid="request"), tokens, prefix_keys=[], extra_pools=transfers)
        operation = self.theirs.prefetch_hit_queue.get(timeout=30)
        acks = []
        if operation.storage_hit_count:
            operation.host_indices = slots_of(self.main, pages[: operation.storage_hit_count // PAGE])
            self.theirs.prefetch_buffer.put(operation)
            while not (ack := self.theirs.ack_prefetch_queue.get(timeout=30)).completed_req:
                acks.append((ack.completed_tokens, ack.pool_hits))
        found = operation.pool_storage_result.restorable_prefix_pages, operation.query_pool_hit_pages
        return (
            operation.storage_hit_count,
            found,
            acks,
            [content(pool, range(PAGES)) for pool in self.pools.values()],
        )
