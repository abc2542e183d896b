"""vLLM's cache groups as the connector sees them, and the set-ups that it refuses."""

import math
from dataclasses import dataclass, field
from typing import Any

from .._engines import refuse
from ._releases import CacheGroup, cache_group

MAX_PARTS = 64  # the manifests of one lookup
_USE_THE_TIER = "StatecacheTier serves whatever vLLM itself can offload"


@dataclass(frozen=True)
class Group:
    """Layers that share a block table. Its repr is part of every manifest's identity."""

    page_tokens: int
    window_pages: int = 0  # the pages before a hit's end that sliding attention reads; 0 for all
    is_state: bool = False
    chunk_tokens: int = 0  # attention doesn't look past the start of a chunk of this many; 0 for none
    # One page for each request, with the tokens that compressed attention hasn't pooled yet. A hit ends where
    # there are none, so this page is neither saved nor loaded, as in vLLM's own prefix cache.
    is_ring: bool = field(default=False, repr=False)

    def first_needed_page(self, tokens: int) -> int:
        if self.is_ring:
            return tokens // self.page_tokens
        if self.chunk_tokens:
            return tokens // self.chunk_tokens * self.chunk_tokens // self.page_tokens
        kept = 1 if self.is_state else self.window_pages
        return max(0, tokens // self.page_tokens - kept) if kept else 0


def _check_pooling(group: CacheGroup) -> None:
    """A page must hold whole rows, so that a hit never ends among the tokens of one."""
    for name, spec in group.specs.items():
        pooled = spec.tokens_per_state
        if pooled != 1 and (group.kind != "full" or pooled < 1 or pooled % 1 or group.page_tokens % pooled):
            pages = f"{group.kind} pages of {group.page_tokens} tokens"
            refuse(f"{pooled} tokens in each row of {name}, with {pages}, in its connector", _USE_THE_TIER)


def _group_of(config: Any, group: CacheGroup) -> Group:
    if group.kind == "ring":
        if not config.cache_config.enable_prefix_caching:
            refuse("a model with a ring buffer without prefix caching", "pass --enable-prefix-caching")
        return Group(group.page_tokens, is_ring=True)
    if group.kind == "state":
        if not group.is_cacheable:
            refuse("a hybrid model without prefix caching", "pass --enable-prefix-caching")
        return Group(group.page_tokens, is_state=True)
    if group.kind not in ("full", "window", "chunked"):
        refuse(f"a cache of the kind {group.kind} in its connector", _USE_THE_TIER)
    if not group.is_cacheable:
        refuse("a window that is replayed after a hit, in its connector", "pass --no-swa-bounded-replay")
    _check_pooling(group)
    if group.kind == "window":
        return Group(group.page_tokens, window_pages=max(1, math.ceil(group.reach / group.page_tokens)))
    return Group(group.page_tokens, chunk_tokens=group.reach)


def check_engine(config: Any) -> None:
    """Raises ValueError for what neither the connector nor the tier can serve."""
    parallel = config.parallel_config
    # Each rank has a scheduler there, and they would disagree on when a lookup or a load has ended.
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        refuse("--distributed-executor-backend external_launcher with several ranks")
    if config.model_config.is_diffusion:
        refuse("diffusion models")


def groups_of(config: Any, cache_config: Any) -> list[Group]:
    """Raises ValueError, with the name of whatever the connector can't serve."""
    check_engine(config)
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism in its connector", _USE_THE_TIER)
    if parallel.world_size > MAX_PARTS:
        refuse(f"more than {MAX_PARTS} ranks in its connector", _USE_THE_TIER)
    if config.cache_config.kv_sharing_fast_prefill:
        refuse("--kv-sharing-fast-prefill in its connector", _USE_THE_TIER)
    if any(group.host_resident or not group.enable_kv_transfer for group in cache_config.kv_cache_groups):
        refuse("cache groups that vLLM keeps from connectors")
    if not cache_config.kv_cache_groups:
        refuse("a model without a KV cache")
    return [_group_of(config, cache_group(group)) for group in cache_config.kv_cache_groups]


def alignment_of(groups: list[Group]) -> int:
    """Every hit and put is a multiple of it, and so whole pages of every group."""
    return math.lcm(*(group.page_tokens for group in groups))


def has_short_windows(groups: list[Group]) -> bool:
    """Whether a window is shorter than the distance between two hits, as with DeepSeek V4's compressors.

    Such windows have raw rows beside a pooled history, and all of them would take 80 times its space. So they
    are saved like recurrent state: only at some lengths, and there only the pages that a hit reads.
    """
    return any(0 < group.window_pages * group.page_tokens < alignment_of(groups) for group in groups)


def block_tokens_of(groups: list[Group]) -> int:
    align = alignment_of(groups)
    return align * math.ceil(256 / align)
