"""Which lengths of a prefix a side pool can restore, by its hit policy."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy


def leading(is_stored: Sequence[bool]) -> int:
    return [*is_stored, False].index(False)


def restorable_pages(transfer: Any, is_stored: Sequence[bool]) -> list[int]:
    """In rising order. `is_stored` says which of the prefix's pages the pool has."""
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        return [*range(1, leading(is_stored) + 1)]
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window = max(1, len(transfer.keys or ()))
        runs = accumulate(is_stored, lambda run, has_page: run + 1 if has_page else 0, initial=0)
        return [pages for pages, run in enumerate(runs) if pages and run >= min(window, pages)]
    if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:  # a block is stored under its last page's key
        block = max(1, transfer.block_pages)
        return [*range(block, leading(is_stored[block - 1 :: block]) * block + 1, block)]
    return []


def limits_the_hit(transfer: Any) -> bool:
    """Block groups are a second form of pages that are restored anyway."""
    return bool(transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS)
