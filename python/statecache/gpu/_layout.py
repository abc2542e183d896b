"""One call's tensors as the device sees them, and the two ways between a buffer there and the caches."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ._placement import DTYPES, Piece, Placement, Span

_FLOAT_TYPES = {"f32": 0, "f16": 1, "bf16": 2}  # as CacheQuantType numbers them
_RAW = -1
_PLACEMENT_FIELDS = 10
SEGMENT_FIELDS = 8  # tensor, first row, rows, first value, values, type, transform, offset
GROUPS_IN_TILE = 64
# The CPU's decoder multiplies and adds in two steps.
KERNEL_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_PROCESSORS_PER_PROGRAM = 4


def target_of(dtype: torch.dtype) -> dict[str, int]:
    """The constants of the decoding kernel for a cache of that dtype."""
    return {
        "TARGET": _FLOAT_TYPES.get(DTYPES[dtype], _RAW),
        "BYTES": dtype.itemsize,
        "GROUPS": GROUPS_IN_TILE,
    }


def suits_kernels(placement: Placement) -> bool:
    """They take rows of up to two axes, and convert no f64."""
    spec, dtype = placement.spec, DTYPES[placement.pool.dtype]
    converts = spec.dtype in _FLOAT_TYPES and dtype in _FLOAT_TYPES
    return (
        converts or (dtype == spec.dtype and spec.store is None)
    ) and placement.value_strides() is not None


def _fields(placement: Placement, pages_at: int) -> list[int]:
    pool = placement.pool
    rows = [placement.first_row, pool.shape[1], pool.stride(0), pool.stride(1)]
    exact_type = _FLOAT_TYPES.get(placement.spec.dtype, _RAW)
    return [pool.data_ptr(), *rows, *(placement.value_strides() or (1, 0, 0)), pages_at, exact_type]


class Layout:
    """Make and use it on one stream. `kernels` is None for plain torch copies."""

    def __init__(
        self,
        placements: Sequence[Placement],
        saved: Sequence[Piece],
        kernels: ModuleType | None,
        device: torch.device,
    ) -> None:
        self._kernels: Any = kernels
        self._placements = placements
        processors = (
            torch.cuda.get_device_properties(device).multi_processor_count
            if kernels and device.type == "cuda"
            else 8
        )
        self._grid = (max(processors // _PROCESSORS_PER_PROGRAM, 1),)

        # One upload has the placements, their page tables and a save's segments, since each upload waits.
        end, self._pages_at = len(placements) * _PLACEMENT_FIELDS, {}
        tables = {id(placement.pages): placement.pages for placement in placements}
        for key, table in tables.items():
            self._pages_at[key], end = end, end + len(table)
        spans = [span for piece in saved for span in piece.spans]
        self._segments_at = {id(span): end + number * SEGMENT_FIELDS for number, span in enumerate(spans)}
        segments = [
            [span.number, span.rows.start, len(span.rows), 0, span.placement.row_values, _RAW, 0, span.offset]
            for span in spans
        ]
        fields = [_fields(placement, self._pages_at[id(placement.pages)]) for placement in placements]
        parts = [np.asarray(part, np.int64).ravel() for part in (fields, *tables.values(), segments)]
        self._tables = torch.from_numpy(np.concatenate(parts)).to(device)

    def decode(self, first_tensor: int, buffer: torch.Tensor, segments_at: int, count: int) -> None:
        """For a buffer of stored segments, whose table counts tensors from that one."""
        start, target = buffer.data_ptr(), target_of(self._placements[first_tensor].pool.dtype)
        self._kernels.decode[self._grid](
            start, start + segments_at, count, self._tables, first_tensor, **target, **KERNEL_OPTIONS
        )

    def scatter(self, piece: Piece, buffer: torch.Tensor) -> None:
        """For a buffer of decoded rows."""
        for span in piece.spans:
            _as_integers(span.placement.pool)[self._index(span)] = _as_integers(span.rows_in(buffer))

    def gather(self, piece: Piece, buffer: torch.Tensor) -> None:
        if self._kernels and all(span.placement.value_strides() for span in piece.spans):
            first = piece.spans[0]
            segments_at = self._tables[self._segments_at[id(first)]].data_ptr()
            constants = {"BYTES": first.placement.pool.element_size(), "GROUPS": GROUPS_IN_TILE}
            self._kernels.gather[self._grid](
                buffer.data_ptr(), segments_at, len(piece.spans), self._tables, **constants, **KERNEL_OPTIONS
            )
            return
        for span in piece.spans:
            _as_integers(span.rows_in(buffer)).copy_(_as_integers(span.placement.pool)[self._index(span)])

    def _index(self, span: Span) -> tuple[Any, Any]:
        """Made on the device, since the upload of an index would wait for the stream."""
        placement, start = span.placement, span.rows.start - span.placement.first_row
        if placement.view.pages is None:
            return 0, slice(start, start + len(span.rows))
        rows, page_rows = (
            torch.arange(start, start + len(span.rows), device=self._tables.device),
            placement.pool.shape[1],
        )
        return self._tables[self._pages_at[id(placement.pages)] + rows // page_rows], rows % page_rows


def _as_integers(array: torch.Tensor) -> torch.Tensor:
    """torch can't index every dtype."""
    return array.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[array.element_size()])
