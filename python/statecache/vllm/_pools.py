"""A worker's paged cache, as a manifest's tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.platforms import current_platform

from ._groups import Group, refuse
from ._identity import DTYPES


@dataclass(frozen=True)
class Pool:
    """One tensor. Its array is (pages, heads, rows, values), or for fixed state (pages, bytes)."""

    name: str
    role: str
    array: torch.Tensor
    splits: int = 1  # the kernel's pages in each of the block table's
    # For an array of bytes: the floats that it holds, one kind after the other, each with its bytes in a row.
    packed: tuple[tuple[torch.dtype, int], ...] = ()

    def floats(self, pages: torch.Tensor) -> list[torch.Tensor]:
        """The floating-point values in some of the array's pages."""
        if not self.packed:
            return [pages] if pages.is_floating_point() else []
        sizes = [size for _, size in self.packed]
        parts = zip(pages[..., : sum(sizes)].split(sizes, dim=-1), self.packed, strict=True)
        return [part.contiguous().view(dtype) for part, (dtype, _) in parts if dtype.is_floating_point]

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


def _attention_pools(name: str, cache: torch.Tensor, spec: Any, cache_dtype: str) -> list[Pool]:
    if cache.dim() != 4 or spec.block_size % cache.shape[2] != 0:
        refuse(f"the cache of {name}, with the shape {tuple(cache.shape)}")
    if str(cache.dtype) not in DTYPES:
        cache = cache.view(torch.uint8)
    pages, heads, rows, values = cache.shape
    splits = spec.block_size // rows
    fp8 = torch.float8_e5m2 if cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()

    def pool(suffix: str, role: str, array: torch.Tensor) -> Pool:
        is_fp8 = spec.kv_quant_mode.name == "FP8_PER_TENSOR"
        return Pool(name + suffix, role, array, splits, ((fp8, array.shape[-1]),) if is_fp8 else ())

    # Telling keys from values only chooses their storage types. Any cut gives the page's bytes back.
    if spec.head_size_v == 0 or values != spec.head_size + spec.head_size_v:
        return [pool("", "rows", cache)]
    if cache.is_cpu and spec.head_size == spec.head_size_v:
        keys, vals = cache.view(pages, heads, 2 * rows, spec.head_size).chunk(2, dim=2)
    else:
        keys, vals = cache.split([spec.head_size, spec.head_size_v], dim=3)
    return [pool(".key", "key", keys), pool(".value", "value", vals)]


def _state_pool(name: str, cache: torch.Tensor, spec: Any) -> Pool:
    parts = zip(spec.dtypes, spec.shapes, strict=True)
    packed = tuple((dtype, math.prod(shape) * dtype.itemsize) for dtype, shape in parts)
    return Pool(name, "state", cache.view(torch.uint8).view(cache.shape[0], -1), packed=packed)


def pools_of(cache_config: Any, groups: list[Group], caches: Mapping[str, Any], cache_dtype: str) -> list[list[Pool]]:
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
                pools.append(_state_pool(name, cache, spec))
            else:
                pools += _attention_pools(name, cache, spec, cache_dtype)
        all_pools.append(pools)
    return all_pools
