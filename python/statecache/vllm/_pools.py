"""A worker's paged cache, as a manifest's tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.platforms import current_platform

from .._engines import refuse
from .._model_config import DTYPES
from ._groups import Group
from ._releases import cache_group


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


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer's cache on this rank."""

    whole: Pool
    key_size: int = 0  # the values of a row that are its key, if the rest are its value
    separate_heads: int | None = None  # its heads, if each lies in a page by itself
    is_replicated: bool = False  # every tensor-parallel rank has the same
    shapes: object = None  # of fixed state

    def pools(self, heads: slice) -> list[Pool]:
        if self.whole.role == "state":
            return [self.whole]
        cache = self.whole.array[:, heads]
        if not self.key_size:
            return [replace(self.whole, array=cache)]
        # Telling keys from values only chooses their storage types. Any cut gives the page's bytes back.
        pages, count, rows, values = cache.shape
        if cache.is_cpu and 2 * self.key_size == values:
            keys, vals = cache.view(pages, count, 2 * rows, self.key_size).chunk(2, dim=2)
        else:
            keys, vals = cache.split([self.key_size, values - self.key_size], dim=3)
        named = (("key", keys), ("value", vals))
        return [Pool(f"{self.whole.name}.{role}", role, array, self.whole.splits) for role, array in named]


def fp8_dtype_of(config: Any) -> torch.dtype:
    return (
        torch.float8_e5m2 if config.cache_config.cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()
    )


def _attention_layer(config: Any, name: str, cache: torch.Tensor, spec: Any) -> Layer:
    if cache.dim() != 4 or spec.block_size % cache.shape[2] != 0:
        refuse(f"the cache of {name}, with the shape {tuple(cache.shape)}")
    quantization = spec.kv_quant_mode.name
    is_float = quantization == "NONE" and str(cache.dtype) in DTYPES
    if not is_float:
        cache = cache.view(torch.uint8)
    _, heads, rows, values = cache.shape
    is_plain = values == spec.head_size + spec.head_size_v
    packed = ((fp8_dtype_of(config), values),) if quantization == "FP8_PER_TENSOR" and is_plain else ()
    return Layer(
        Pool(name, "rows", cache, spec.block_size // rows, packed),
        key_size=spec.head_size if is_float and is_plain and spec.head_size_v else 0,
        separate_heads=heads if is_plain and spec.head_size_v and spec.num_head_slots is None else None,
        is_replicated=getattr(spec, "max_tp_shards", None) == 1,
    )


def _state_layer(name: str, cache: torch.Tensor, spec: Any) -> Layer:
    parts = zip(spec.dtypes, spec.shapes, strict=True)
    packed = tuple((dtype, math.prod(shape) * dtype.itemsize) for dtype, shape in parts)
    pool = Pool(name, "state", cache.view(torch.uint8).view(cache.shape[0], -1), packed=packed)
    return Layer(pool, shapes=spec.shapes)


def layers_of(
    config: Any, cache_config: Any, groups: list[Group], caches: Mapping[str, Any]
) -> list[list[Layer]]:
    """For each group, in vLLM's order."""
    owners = {layer for tensor in cache_config.kv_cache_tensors for layer in tensor.layers}
    all_layers = []
    for group, theirs in zip(groups, cache_config.kv_cache_groups, strict=True):
        layers = []
        for name, spec in cache_group(theirs).specs.items():
            if name not in owners:
                continue  # it reads another layer's cache
            cache = caches[name]
            if not isinstance(cache, torch.Tensor):
                refuse(f"the cache of {name}, which is a {type(cache).__name__}")
            layers.append(
                _state_layer(name, cache, spec)
                if group.is_state
                else _attention_layer(config, name, cache, spec)
            )
        all_layers.append(layers)
    return all_layers
