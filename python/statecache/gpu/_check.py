"""Sends a pattern through the kernels on the user's own device, and compares it with the CPU's decoder."""

import functools
import itertools
from types import ModuleType

import numpy as np
import torch

from .. import _native
from .._guard import log
from .._manifest import Manifest
from .._values import CacheQuantType
from .._views import TensorView
from ._layout import Layout
from ._placement import DTYPES, Piece, Placer, Span, aligned
from ._streams import Stream

_ROWS, _HEADS, _HEAD_VALUES = 3, 2, 36  # so that a row ends inside a group, and its last page is half full
_VALUES = _HEADS * _HEAD_VALUES
_EXACT, _PACKED = (-1, 0), (9, 0)
_ESCAPES = 11
_ENCODINGS = [
    _EXACT,
    _PACKED,
    *(
        (kind.to_u8(), transform)
        for kind in CacheQuantType
        for transform in range(3 if kind.group_values > 1 else 1)
    ),
]


def _random_bytes(
    draw: np.random.Generator, encoding: tuple[int, int], dtype: torch.dtype
) -> tuple[bytes, bytes]:
    """A segment's rows and parameters. Floats get any bits, and groups any codes with finite scales."""
    if encoding == _EXACT:
        return draw.bytes(_ROWS * _VALUES * dtype.itemsize), b""
    if encoding == _PACKED:
        count = _ROWS * _VALUES
        codes = draw.integers(16, size=(-(-count // 32), 2, 16), dtype=np.uint8)
        places = np.sort(draw.choice(count, _ESCAPES, replace=False))
        codes.ravel()[places] = 0
        escapes = (places << 8 | draw.choice([1, 200, 255], _ESCAPES)).astype("<u4")
        planes = draw.bytes(codes.size) + (codes[:, 0] | codes[:, 1] << 4).tobytes()
        return (_ESCAPES << 8 | 115).to_bytes(4, "little") + planes + escapes.tobytes(), b""
    kind = CacheQuantType.from_u8(encoding[0])
    stored = np.frombuffer(bytearray(draw.bytes(_ROWS * kind.row_bytes(_VALUES))), np.uint8)
    if kind.group_values > 1:
        stored.reshape(-1, kind.group_bytes)[:, 1:4:2] &= 0xBF
    means = torch.from_numpy(draw.normal(size=_VALUES)).bfloat16().view(torch.uint8)
    return stored.tobytes(), means.numpy().tobytes() if encoding[1] == 2 else b""


def _difference(kernels: ModuleType, device: torch.device, dtype: torch.dtype) -> str | None:
    name, draw = DTYPES[dtype], np.random.default_rng(0)
    encodings = _ENCODINGS if dtype.is_floating_point and dtype != torch.float64 else [_EXACT]
    packed, table, expected = bytearray(), [], []
    for number, encoding in enumerate(encodings):
        stored, means = _random_bytes(draw, encoding, dtype)
        packed += bytes(aligned(len(packed) + len(means)) - len(packed) - len(means)) + means
        table.append([0, number * _ROWS, _ROWS, 0, _VALUES, *encoding, len(packed)])
        packed += stored
        source = "bf16" if encoding == _PACKED else name
        expected.append(_native.decode_stored((_ROWS, _VALUES, *encoding), stored, means, source, name))
    segments_at = aligned(len(packed))
    packed = packed.ljust(segments_at) + np.array(table, np.int64).tobytes()

    spec = {"name": "rows", "role": "rows", "dtype": name, "shape": [_HEADS, "prefix_tokens", _HEAD_VALUES]}
    manifest = Manifest({"version": 1, "identity": {"weights": "check"}, "tensors": [spec]})
    rows = len(encodings) * _ROWS
    pages = draw.permutation(rows)[: (rows + 1) // 2]
    pool = torch.empty(rows, _HEADS, 2, _HEAD_VALUES, dtype=dtype, device=device)
    (placement,) = Placer(manifest, device, is_written=True).for_restore(
        {"rows": TensorView(pool, pages=pages)}, rows, range(rows)
    )
    piece = Piece([Span(0, placement, placement.rows, 0)])
    layout, by_torch = (Layout([placement], [piece], each, device) for each in (kernels, None))
    layout.decode(
        0, (sent := torch.frombuffer(packed, dtype=torch.uint8).to(device)), segments_at, len(table)
    )
    for step, gatherer in (("decoding", by_torch), ("gathering", layout)):
        gathered = torch.empty(piece.spans[0].end, dtype=torch.uint8, device=device)
        gatherer.gather(piece, gathered)
        for encoding, ours, theirs in zip(
            encodings, gathered.cpu().chunk(len(encodings)), expected, strict=True
        ):
            if ours.numpy().tobytes() != theirs:
                plain = {_EXACT: "exact rows", _PACKED: "packed rows"}
                kind = plain.get(encoding) or CacheQuantType.from_u8(encoding[0])
                transform = " with the transform" if encoding[1] else ""
                return f"{step} {kind}{transform} as {name} gives other bits than on the CPU"
    del sent
    return None


def check_kernels(device: torch.device) -> ModuleType | str:
    """The kernels, or why they can't be used there. The first call on a machine compiles them."""
    try:
        from . import _kernels

        found: list[str | None] = []
        Stream(device).run(lambda: found.extend(_difference(_kernels, device, dtype) for dtype in DTYPES))
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(itertools.islice(str(error).split(), 40))}"
    return next(filter(None, found), _kernels)


@functools.cache
def working_kernels(device: torch.device) -> ModuleType | None:
    kernels = check_kernels(device)
    if not isinstance(kernels, str):
        return kernels
    log.warning(
        "statecache: decoding on the CPU, which is slower, because the kernels fail on %s: %r",
        device,
        kernels,
    )
    return None
