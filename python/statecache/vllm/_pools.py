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

# A row of fp8_ds_mla ends with the rotary part of its key, which isn't quantized and so shows any NaN.
_ROPE_PART = (torch.bfloat16, 128)
_V32_ROW = ((torch.uint8, 528), _ROPE_PART)
_V4_ROW = ((torch.uint8, 448), _ROPE_PART)
_V4_SCALE_BYTES = 8  # for each row, after all the rows of a page


@dataclass(frozen=True)
class Pool:
    """One tensor. Its array is (pages, heads, rows, values), or for fixed state (pages, bytes)."""

    name: str
    role: str
    array: torch.Tensor
    splits: int = 1  # the kernel's pages in each of the block table's
    # For an array of bytes: the floats that it holds, one kind after the other, each with its bytes in a row.
    packed: tuple[tuple[torch.dtype, int], ...] = ()
    row_tokens: int = 1  # compressed attention pools several tokens into a row
    is_exact: bool = False  # whatever the storage says

    def rows_in_page(self, group: Group) -> int:
        return group.page_tokens // self.row_tokens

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
            shape[1] = "prefix_tokens" if self.row_tokens == 1 else {"prefix_tokens_div": self.row_tokens}
        if self.is_exact:
            fields["store"] = "exact"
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
    scale_bytes: int = 0  # of each row, if a page has them after all of its rows

    def pools(self, heads: slice) -> list[Pool]:
        if self.whole.role == "state":
            return [self.whole]
        cache = self.whole.array[:, heads]
        if self.scale_bytes:
            return self._rows_and_scales(cache)
        if not self.key_size:
            return [replace(self.whole, array=cache)]
        # Telling keys from values only chooses their storage types. Any cut gives the page's bytes back.
        pages, count, rows, values = cache.shape
        if cache.is_cpu and 2 * self.key_size == values == cache.stride(2):
            keys, vals = cache.view(pages, count, 2 * rows, self.key_size).chunk(2, dim=2)
        else:
            keys, vals = cache.split([self.key_size, values - self.key_size], dim=3)
        named = (("key", keys), ("value", vals))
        return [
            replace(self.whole, name=f"{self.whole.name}.{role}", role=role, array=x) for role, x in named
        ]

    def _rows_and_scales(self, cache: torch.Tensor) -> list[Pool]:
        pages, _, rows, size = cache.shape
        parts = cache.view(pages, 1, -1).split([rows * (size - self.scale_bytes), rows * self.scale_bytes], 2)
        values, scales = (part.unflatten(2, (rows, -1)) for part in parts)
        return [
            replace(self.whole, array=values),
            replace(self.whole, name=f"{self.whole.name}.scales", array=scales, packed=()),
        ]


def fp8_dtype_of(config: Any) -> torch.dtype:
    return (
        torch.float8_e5m2 if config.cache_config.cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()
    )


def _has_pages_of_its_own(config: Any, name: str, cache: torch.Tensor, spec: Any) -> bool:
    """Where layers are packed into one block, vLLM may give a kernel smaller pages than it shows us."""
    if spec.tokens_per_state == 1 and spec.uses_slot_mapping:
        return False
    bound = getattr(config.compilation_config.static_forward_context.get(name), "kv_cache", None)
    return not isinstance(bound, torch.Tensor) or len(bound) != len(cache)


def _with_padding(name: str, cache: torch.Tensor, spec: Any) -> torch.Tensor:
    """A kernel's own pages are spread evenly over a padded page, so they reach into its padding."""
    pages, heads, rows, _ = cache.shape
    if heads != 1 or rows * spec.tokens_per_state != spec.block_size or spec.page_size_bytes % rows:
        refuse(f"the padded pages of {name}, which its kernel splits", "try a smaller --block-size")
    cache, size = cache.view(torch.uint8), spec.page_size_bytes
    return cache.as_strided((pages, 1, rows, size // rows), (cache.stride(0), size, size // rows, 1))


def _bytes_of(row: tuple[tuple[torch.dtype, int], ...]) -> int:
    return sum(size for _, size in row)


def _attention_layer(config: Any, name: str, cache: torch.Tensor, spec: Any) -> Layer:
    row_tokens = int(spec.tokens_per_state)
    if cache.dim() != 4 or spec.block_size % (cache.shape[2] * row_tokens) != 0:
        refuse(f"the cache of {name}, with the shape {tuple(cache.shape)}")
    _, heads, rows, _ = cache.shape
    pool = Pool(name, "rows", cache, spec.block_size // (rows * row_tokens), row_tokens=row_tokens)
    layer = Layer(pool, is_replicated=getattr(spec, "max_tp_shards", None) == 1)
    is_split = _has_pages_of_its_own(config, name, cache, spec)
    if is_split and spec.page_size_bytes != spec.unpadded_page_size_bytes:
        return replace(layer, whole=replace(pool, array=_with_padding(name, cache, spec)))

    quantization = spec.kv_quant_mode.name
    is_float = quantization == "NONE" and str(cache.dtype) in DTYPES
    if is_float:
        # A compressor keeps its inputs in f32 on purpose, and they may not fit a narrower type.
        pool = replace(pool, is_exact=cache.dtype.itemsize > config.model_config.dtype.itemsize)
    else:
        pool = replace(pool, array=cache.view(torch.uint8))
    values = pool.array.shape[3]
    is_plain = values == spec.head_size + spec.head_size_v
    if quantization == "FP8_PER_TENSOR" and is_plain:
        pool = replace(pool, packed=((fp8_dtype_of(config), values),))
    elif getattr(spec, "cache_dtype_str", None) == "fp8_ds_mla" and heads == 1 and not is_split:
        if (spec.head_size, values) == (576, _bytes_of(_V32_ROW)):
            pool = replace(pool, packed=_V32_ROW)
        elif (spec.model_version, values) == ("deepseek_v4", _bytes_of(_V4_ROW) + _V4_SCALE_BYTES):
            return replace(layer, whole=replace(pool, packed=_V4_ROW), scale_bytes=_V4_SCALE_BYTES)
    return replace(
        layer,
        whole=pool,
        key_size=spec.head_size if is_float and is_plain and spec.head_size_v else 0,
        separate_heads=heads if is_plain and spec.head_size_v and spec.num_head_slots is None else None,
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
            if name not in owners or group.is_ring:
                continue  # it reads another layer's cache, or has nothing that a hit needs
            cache = caches[name]
            if not isinstance(cache, torch.Tensor):
                refuse(f"the cache of {name}, which is a {type(cache).__name__}")
            layers.append(
                _state_layer(name, cache, spec)
                if group.is_state
                else _attention_layer(config, name, cache, spec)
            )
        all_layers.append(layers)
    has_ring = any(
        group.is_ring and cache_group(theirs).specs
        for group, theirs in zip(groups, cache_config.kv_cache_groups, strict=True)
    )
    if has_ring and all(layer.whole.row_tokens == 1 for own in all_layers for layer in own):
        refuse("a ring buffer that belongs to no compressed attention, in its connector")
    return all_layers
