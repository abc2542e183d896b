"""How the bytes of LMCache's memory objects map to the tensors of a manifest."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

import statecache

from .._guard import log
from .._nan import has_nan, has_nan_unless_f32
from ._options import PluginOptions

MemoryObject = Any
Shapes = Sequence[Sequence[int]]

_FLOATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_MAX_BLOCK_TOKENS = 65536


class Layout(Protocol):
    manifest: statecache.Manifest
    chunk_tokens: int  # 0 if the shapes don't tell

    def block(self, key: bytes, parent: bytes, source: MemoryObject) -> statecache.KeyedBlock: ...

    def read(self, hit: statecache.Hit, target: MemoryObject) -> None: ...

    def has_nan(self, source: MemoryObject) -> bool: ...


def layout_of(options: PluginOptions, model: str, shapes: Shapes, dtypes: Sequence[Any]) -> Layout:
    """The layout of a model's whole chunks."""
    if shapes and all(len(shape) == 3 or (len(shape) == 4 and shape[0] in (1, 2)) for shape in shapes):
        return Planes(options, model, _groups(shapes, dtypes))
    return Serialized(options, model)


def _manifest(options: PluginOptions, model: str, layout: str, **fields: Any) -> statecache.Manifest:
    identity = {
        "weights": options.weights,
        "engine": "lmcache",
        "extra": {"model": model, "layout": layout},
    }
    return statecache.Manifest({"version": 1, "label": model, "identity": identity} | fields)


@dataclass(frozen=True)
class _Group:
    """Layers of one shape. Two planes are keys and values; one is MLA's latents, or the two fused."""

    planes: int
    layers: int
    slots: int
    width: int
    dtype: Any


def _groups(shapes: Shapes, dtypes: Sequence[Any]) -> list[_Group]:
    return [
        _Group(shape[0] if len(shape) == 4 else 1, shape[-3], shape[-2], shape[-1], dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def _tokens(groups: Sequence[_Group]) -> int:
    # Windowed and pooled groups have fewer slots than the rest, whose rows then span several.
    return math.gcd(*(group.slots for group in groups))


class Planes:
    """Groups of [planes, layers, slots, width], one after the other. They are read and written in place."""

    def __init__(self, options: PluginOptions, model: str, groups: Sequence[_Group]) -> None:
        self._converts = model in options.attention_models
        storage = dict(options.storage or {}) if self._converts else {}
        if options.storage and not self._converts:
            log.warning("statecache: %r is stored exact, since attention_models doesn't list it", model)
        self.chunk_tokens = max(group.slots for group in groups)
        tokens = _tokens(groups)
        tensors = []
        for index, group in enumerate(groups):
            dtype = self._dtype(group)
            row = group.slots // tokens * group.width * group.dtype.itemsize // dtype.itemsize
            for role in _roles(group):
                tensor = {
                    "name": f"groups.{index}.{role}",
                    "role": role,
                    "dtype": _FLOATS.get(dtype, "u8"),
                    "shape": [group.layers, "prefix_tokens", row],
                }
                if role == "rows" and dtype in _FLOATS:
                    tensor |= _single_plane_store(model, storage)
                tensors.append(tensor)
        layout = " ".join(f"{group.dtype}x{group.slots}" for group in groups)
        self.manifest = _manifest(
            options, model, layout, block_tokens=tokens, storage=storage, tensors=tensors
        )

    def block(self, key: bytes, parent: bytes, source: MemoryObject) -> statecache.KeyedBlock:
        tokens, tensors = self._views(source)
        return statecache.KeyedBlock(key, tokens, tensors, parent)

    def read(self, hit: statecache.Hit, target: MemoryObject) -> None:
        tokens, tensors = self._views(target)
        if tokens != hit.tokens:
            raise statecache.InvalidArgumentError(f"a chunk has {hit.tokens} tokens, and its buffer {tokens}")
        hit.read(tensors)

    def has_nan(self, source: MemoryObject) -> bool:
        groups = _groups(source.get_shapes(), source.get_dtypes())
        dtypes = [group.dtype for group in groups for _ in _roles(group)]
        planes = zip(self._views(source)[1].values(), dtypes, strict=True)
        floats = (plane.view(-1).view(dtype) for plane, dtype in planes if dtype.is_floating_point)
        return any(map(has_nan if self._converts else has_nan_unless_f32, floats))

    def _dtype(self, group: _Group) -> Any:
        return group.dtype if self._converts and group.dtype in _FLOATS else torch.uint8

    def _views(self, memory: MemoryObject) -> tuple[int, dict[str, Any]]:
        groups = _groups(memory.get_shapes(), memory.get_dtypes())
        tokens, buffer, offset, tensors = _tokens(groups), memory.byte_array, 0, {}
        for index, group in enumerate(groups):
            dtype = self._dtype(group)
            size = group.layers * group.slots * group.width * group.dtype.itemsize
            for role in _roles(group):
                plane = torch.frombuffer(buffer, dtype=dtype, count=size // dtype.itemsize, offset=offset)
                tensors[f"groups.{index}.{role}"] = plane.view(group.layers, tokens, -1)
                offset += size
        return tokens, tensors


def _roles(group: _Group) -> tuple[str, ...]:
    return ("key", "value") if group.planes == 2 else ("rows",)


def _single_plane_store(model: str, storage: dict[str, Any]) -> dict[str, Any]:
    """One plane stands for both keys and values, so it takes a cache type that both have."""
    key, value = storage.get("cache_type_k"), storage.get("cache_type_v")
    if str(key).lower() != str(value).lower():
        log.warning(
            "statecache: %r has keys and values in one plane, which takes no cache type "
            "unless cache_type_k equals cache_type_v",
            model,
        )
        return {}
    return {} if key is None else {"store": key}


class Serialized:
    """Bytes of any length, such as a serde's output, after a header and padded to whole rows."""

    _ROW_BYTES = 16384
    _HEADER = struct.Struct("<QQ")  # the bytes that follow, and the size of the buffer that they came from

    chunk_tokens = 0

    def __init__(self, options: PluginOptions, model: str) -> None:
        tensor = {"name": "bytes", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", self._ROW_BYTES]}
        self.manifest = _manifest(
            options, model, "serialized", block_tokens=_MAX_BLOCK_TOKENS, tensors=[tensor]
        )

    def block(self, key: bytes, parent: bytes, source: MemoryObject) -> statecache.KeyedBlock:
        data = source.byte_array.cast("B")
        end = self._HEADER.size + len(data)
        rows = -(-end // self._ROW_BYTES)
        padded = bytearray(rows * self._ROW_BYTES)
        self._HEADER.pack_into(padded, 0, len(data), _room(source))
        memoryview(padded)[self._HEADER.size : end] = data
        return statecache.KeyedBlock(key, rows, self._views(padded), parent)

    def read(self, hit: statecache.Hit, target: MemoryObject) -> None:
        padded = bytearray(hit.tokens * self._ROW_BYTES)
        hit.read(self._views(padded))
        size, room = self._HEADER.unpack_from(padded)
        if room != _room(target):
            raise statecache.InvalidArgumentError(
                f"a chunk was serialized into {room} bytes, and its buffer has {_room(target)}"
            )
        if size != target.get_size():
            target.set_used_size(size)
        target.byte_array.cast("B")[:] = memoryview(padded)[self._HEADER.size :][:size]

    def has_nan(self, source: MemoryObject) -> bool:
        return False  # a serde's format is its own

    def _views(self, padded: bytearray) -> dict[str, Any]:
        return {"bytes": torch.frombuffer(padded, dtype=torch.uint8).view(-1, self._ROW_BYTES)}


def _room(memory: MemoryObject) -> int:
    pairs = zip(memory.get_shapes(), memory.get_dtypes(), strict=True)
    return int(sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs))
