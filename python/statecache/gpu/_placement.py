"""Where a tensor's rows lie on a device, and how a transfer is cut into pieces that fit a buffer."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .. import _arrays
from .._arrays import bad_tensor
from .._manifest import Manifest, TensorSpec
from .._views import Tensors, TensorView

DTYPES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
DTYPES |= {torch.int32: "i32", torch.uint32: "u32", torch.int64: "i64", torch.uint8: "u8"}
_BYTES_OF = {name: dtype.itemsize for dtype, name in DTYPES.items()}
_ONE_PAGE = np.zeros(1, np.int64)
ALIGNMENT = 16
SEGMENT_OVERHEAD_BYTES = 64 + ALIGNMENT  # its row in the table, and its padding


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, eq=False)
class Placement:
    """One tensor. An array without pages is one page, and a state tensor is one row."""

    spec: TensorSpec
    view: TensorView  # as the caller gave it
    pool: torch.Tensor  # (pages, a page's rows, a row's axes...)
    pages: np.ndarray[Any, Any]
    first_row: int  # of the first page
    rows: range  # those of the prefix that are moved

    @property
    def row_values(self) -> int:
        return math.prod(self.pool.shape[2:])

    @property
    def row_bytes(self) -> int:
        return self.row_values * int(self.pool.element_size())

    @property
    def most_row_bytes(self) -> int:
        """In a buffer, stored or decoded. Any segment may be exact, and may have only one row."""
        values, store = self.row_values, self.spec.store
        stored = max(values * _BYTES_OF[self.spec.dtype], store.row_bytes(values) if store else 0)
        # The eighth covers a transform's means, and the further segments of a long row.
        return max(stored + values // 8, self.row_bytes) + SEGMENT_OVERHEAD_BYTES

    def value_strides(self) -> tuple[int, int, int] | None:
        """(inner, outer_stride, inner_stride) if a row's value v is at v // inner * outer_stride +
        v % inner * inner_stride."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(self.pool.shape[2:], self.pool.stride()[2:], strict=True):
            if size > 1 and axes and axes[-1][1] == size * stride:
                axes[-1] = (axes[-1][0] * size, stride)
            elif size > 1:
                axes.append((size, stride))
        (_, outer_stride), (inner, inner_stride) = [(1, 0), (1, 0), *axes][-2:]
        return (inner, outer_stride, inner_stride) if len(axes) <= 2 else None


def tokens_in_row(spec: TensorSpec) -> int:
    return 1 if spec.token_axis is None else spec.shape[spec.token_axis].n or 1


class Placer:
    """Checks the views of one call. A kernel would follow a wrong one into other memory."""

    def __init__(self, manifest: Manifest, device: torch.device, *, is_written: bool) -> None:
        self._manifest, self._device, self._is_written = manifest, device, is_written
        self._tables: dict[int, np.ndarray[Any, Any]] = {}  # by id: most tensors share one

    def for_restore(self, tensors: Tensors, tokens: int, wanted: range) -> list[Placement]:
        placements = []
        for name, given in tensors.items():
            spec, view, pool, pages = self._locate(name, given)
            shape, axis, rows = list(self._manifest.shape(name, tokens)), spec.token_axis, range(1)
            if axis is not None:
                per_row = tokens_in_row(spec)
                rows = range(
                    max(wanted.start // per_row, tokens // per_row - shape.pop(axis)), wanted.stop // per_row
                )
            if list(pool.shape[2:]) != shape:
                raise bad_tensor(
                    name, f"a row has the shape {tuple(pool.shape[2:])}, expected {tuple(shape)}"
                )
            first_row = rows.start if view.first_row is None else view.first_row
            end_row = first_row + self._room(view, pool, pages)
            if rows and (rows.start < first_row or rows.stop > end_row):
                problem = (
                    f"it has rows {first_row} to {end_row}, and the read gives {rows.start} to {rows.stop}"
                )
                raise bad_tensor(name, problem)
            placements.append(
                Placement(spec, view, pool, pages, first_row, rows if math.prod(shape) else range(0))
            )
        return placements

    def for_save(self, tensors: Tensors) -> list[Placement]:
        placements = []
        for name, given in tensors.items():
            spec, view, pool, pages = self._locate(name, given)
            first_row = view.first_row or 0
            rows = range(first_row, first_row + self._room(view, pool, pages)) if pool.numel() else range(0)
            placements.append(Placement(spec, view, pool, pages, first_row, rows))
        return placements

    @staticmethod
    def _room(view: TensorView, pool: torch.Tensor, pages: np.ndarray[Any, Any]) -> int:
        room = len(pages) * int(pool.shape[1])
        return room if view.rows is None else min(view.rows, room)

    def _locate(
        self, name: str, given: Any
    ) -> tuple[TensorSpec, TensorView, torch.Tensor, np.ndarray[Any, Any]]:
        spec, view = (
            self._manifest.tensor(name),
            given if isinstance(given, TensorView) else TensorView(given),
        )
        array: Any = view.array
        _arrays.check_array(name, array, is_written=self._is_written)
        if not _arrays.is_torch(array) or array.device != self._device:
            raise bad_tensor(name, f"it isn't a torch tensor on {self._device}")
        dtype = DTYPES.get(array.dtype, str(array.dtype))
        if dtype != spec.dtype and not (
            dtype in _BYTES_OF and array.is_floating_point() and "f" in spec.dtype
        ):
            raise bad_tensor(name, f"its dtype is {dtype}, expected {spec.dtype}")
        if spec.token_axis is None and view.pages is not None:
            raise bad_tensor(name, "it has pages, expected none for a state tensor")
        pool = torch.atleast_1d(array.detach().resolve_neg())
        pool = pool[None] if view.pages is None else pool
        if pool.dim() != len(spec.shape) + 1:
            raise bad_tensor(
                name, f"it has the shape {tuple(array.shape)}, and the manifest {len(spec.shape)} axes"
            )
        pool = pool[:, None] if spec.token_axis is None else pool.movedim(spec.token_axis + 1, 1)
        pages = _ONE_PAGE if view.pages is None else self._table(name, view.pages)
        if pages.size and pages.max() >= len(pool):
            raise bad_tensor(name, f"it lists page {pages.max()}, and its pool has {len(pool)}")
        return spec, view, pool, pages

    def _table(self, name: str, pages: Any) -> np.ndarray[Any, Any]:
        if id(pages) not in self._tables:
            table = self._tables[id(pages)] = _arrays.integers("pages", pages, max_rank=1).astype(np.int64)
            if self._is_written and np.unique(table).size < table.size:
                raise bad_tensor(name, "it lists a page twice, expected pages that don't overlap")
        return self._tables[id(pages)]


@dataclass(frozen=True)
class Span:
    """Rows of one tensor, and where they lie in a buffer when they are decoded."""

    number: int  # of the tensor in its call
    placement: Placement
    rows: range
    offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.rows) * self.placement.row_bytes

    def rows_in(self, buffer: torch.Tensor) -> torch.Tensor:
        pool = self.placement.pool
        return buffer[self.offset : self.end].view(pool.dtype).view(len(self.rows), *pool.shape[2:])

    def view_of(self, buffer: torch.Tensor) -> TensorView:
        """The same with the manifest's axes."""
        rows, axis = self.rows_in(buffer), self.placement.spec.token_axis
        return (
            TensorView(rows[0])
            if axis is None
            else TensorView(rows.movedim(0, axis), first_row=self.rows.start)
        )


@dataclass
class Piece:
    """What crosses the bus in one copy: a run of whole tensors of one dtype, or a part of one."""

    spans: list[Span] = field(default_factory=list)
    is_part: bool = False
    is_oversized: bool = False  # a row of it doesn't fit a buffer


def pieces_of(placements: Iterable[Placement], buffer_bytes: int) -> Iterator[Piece]:
    piece, used = Piece(), 0
    for number, placement in enumerate(placements):
        if not (rows := placement.rows):
            continue
        # A segment that is cut at either end of the rows still has all of its means.
        ends = 2 * aligned(2 * placement.row_values) * placement.spec.transform + 2 * ALIGNMENT
        most = len(rows) * placement.most_row_bytes + ends
        if piece.spans and (
            used + most > buffer_bytes or piece.spans[0].placement.pool.dtype != placement.pool.dtype
        ):
            yield piece
            piece, used = Piece(), 0
        if most <= buffer_bytes:
            piece.spans.append(
                Span(number, placement, rows, aligned(piece.spans[-1].end) if piece.spans else 0)
            )
            used += most
        elif (most_rows := (buffer_bytes - ends) // placement.most_row_bytes) <= 0:
            yield Piece([Span(number, placement, rows, 0)], is_oversized=True)
        else:
            step = math.ceil(len(rows) / math.ceil(len(rows) / most_rows))
            for start in range(0, len(rows), step):
                yield Piece([Span(number, placement, rows[start : start + step], 0)], is_part=True)
    if piece.spans:
        yield piece
