"""A worker's paged cache, as a manifest's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ._groups import Group, refuse
from ._identity import DTYPES


@dataclass(frozen=True)
class Pool:
    """One tensor. Its array is (pages, heads, rows, values), or for fixed state (pages, bytes)."""

    name: str
    role: str
    array: torch.Tensor
    splits: int = 1  # the kernel's pages in each of the block table's

    def page_ids(self, ids: list[int]) -> list[int]:
        return (
            ids if self.splits == 1 else [page * self.splits + i for page in ids for i in range(self.splits)]
        )

    def describe(self, group: Group) -> dict[str, Any]:
        shape: list[object] = list(self.array.shape[1:])
        fields: dict[str, Any] = {"name": self.name, "role": self.role, "shape": shape}
        if not group.is_state:
            shape[1] = "prefix_tokens"
        if group.window_pages:
            fields["window"] = group.window_pages * group.page_tokens + 1
        return fields | {"dtype": DTYPES.get(str(self.array.dtype), "u8")}


def _attention_pools(name: str, cache: torch.Tensor, spec: Any) -> list[Pool]:
    if cache.dim() != 4 or spec.block_size % cache.shape[2] != 0:
        refuse(f"the cache of {name}, with the shape {tuple(cache.shape)}")
    if str(cache.dtype) not in DTYPES:
        cache = cache.view(torch.uint8)
    pages, heads, rows, values = cache.shape
    splits = spec.block_size // rows
    # Telling keys from values only chooses their storage types. Any cut gives the page's bytes back.
    if spec.head_size_v == 0 or values != spec.head_size + spec.head_size_v:
        return [Pool(name, "rows", cache, splits)]
    if cache.is_cpu and spec.head_size == spec.head_size_v:
        keys, vals = cache.view(pages, heads, 2 * rows, spec.head_size).chunk(2, dim=2)
    else:
        keys, vals = cache.split([spec.head_size, spec.head_size_v], dim=3)
    return [Pool(f"{name}.key", "key", keys, splits), Pool(f"{name}.value", "value", vals, splits)]


def pools_of(cache_config: Any, groups: list[Group], caches: Mapping[str, Any]) -> list[list[Pool]]:
    """For each group, in the order of its layers."""
    owners = {layer for tensor in cache_config.kv_cache_tensors for layer in tensor.layers}
    all_pools = []
    for group, layers in zip(groups, cache_config.kv_cache_groups, strict=True):
        pools = []
        # The other layers read one of these layers' caches.
        for name in filter(owners.__contains__, layers.layer_names):
            spec = getattr(layers.kv_cache_spec, "kv_cache_specs", {}).get(name, layers.kv_cache_spec)
            cache = caches[name]
            if not isinstance(cache, torch.Tensor):
                refuse(f"the cache of {name}, which is a {type(cache).__name__}")
            if group.is_state:
                pools.append(Pool(name, "state", cache.view(torch.uint8).view(cache.shape[0], -1)))
            else:
                pools += _attention_pools(name, cache, spec)
        all_pools.append(pools)
    return all_pools
