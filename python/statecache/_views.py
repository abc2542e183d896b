"""Turns the caller's arrays into the native module's views, and stages those of a device through the host."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from . import _arrays, _checks
from ._arrays import Array, bad_tensor
from ._manifest import Manifest
from ._overlap import Target, refuse_overlap

ViewFields = tuple[str, int, str, Sequence[int], Sequence[int], int | None, tuple[int, int, bytes] | None]


@dataclass(frozen=True, eq=False)
class TensorView:
    """An array with its place in the prefix, or with rows that are scattered over pages.

    `first_row` is the prefix's row that the view's row 0 stands for. Left out, a source ends with the last
    row, and a buffer starts with the first row that the read returns.

    With `pages`, the array is a pool: its first axis counts pages, and each page has the manifest's axes.
    The view is the listed pages in order, or their first `rows` rows.
    """

    array: Array
    _: KW_ONLY
    first_row: int | None = None
    pages: Sequence[int] | Array | None = None
    rows: int | None = None


Tensors = Mapping[str, Array | TensorView]


class BoundView:
    """One tensor of a call. Keep it for as long as `fields` is in use."""

    def __init__(self, manifest: Manifest, name: str, given: Array | TensorView, *, is_written: bool) -> None:
        self.name = _checks.text("a tensor's name", name)
        self._manifest = manifest
        self._array: Any = given
        self._first_row: int | None = None
        self._pages: np.ndarray[Any, Any] | None = None
        self._rows: int | None = None
        self._staged: Any = None
        if isinstance(given, TensorView):
            self._take(given)
        _arrays.check_array(name, self._array, is_written=is_written)
        if self._pages is not None:
            self._check_pages(self._pages, is_written)

    def _take(self, view: TensorView) -> None:
        self._array = view.array
        if view.first_row is not None:
            self._first_row = _checks.count("first_row", view.first_row)
        if view.pages is not None:
            self._pages = _arrays.integers("pages", view.pages, max_rank=1)
        elif view.rows is not None:
            raise bad_tensor(self.name, "it has rows without pages; slice the array instead")
        self._rows = view.rows

    def _check_pages(self, pages: np.ndarray[Any, Any], is_written: bool) -> None:
        spec = self._manifest.tensor(self.name)
        shape = tuple(self._array.shape)
        if spec.token_axis is None:
            raise bad_tensor(self.name, "it has pages, expected none for a state tensor")
        if len(shape) != len(spec.shape) + 1:
            raise bad_tensor(
                self.name, f"its pool has the shape {shape}, expected pages and {len(spec.shape)} axes"
            )
        if pages.size > 0 and pages.max() >= shape[0]:
            raise bad_tensor(self.name, f"it lists page {pages.max()}, and its pool has {shape[0]}")
        if is_written and np.unique(pages).size < pages.size:
            raise bad_tensor(self.name, "it lists a page twice, expected pages that don't overlap")

    def locate(self, filled_tokens: int | None = None) -> None:
        """Finds the memory. `filled_tokens` is the length of a prefix that will be read into it whole."""
        pages = self._pages
        if _arrays.is_on_device(self._array):
            self._staged = self._stage(filled_tokens)
            pages = None if pages is None else np.arange(pages.size, dtype=np.uint32)
        self.memory = memory = _arrays.memory_of(
            self.name, self._array if self._staged is None else self._staged
        )
        self.written_pages = None if pages is None else frozenset(pages.tolist())
        shape, strides, paging = list(memory.shape), memory.strides, None
        if pages is not None:
            axis = self._manifest.tensor(self.name).token_axis or 0
            shape, strides = shape[1:], strides[1:]
            paging = (
                _checks.count("a page's rows", shape[axis], _checks.MAX_UINT32),
                memory.strides[0],
                pages.tobytes(),
            )
            room = shape[axis] * pages.size
            shape[axis] = room if self._rows is None else _checks.count("rows", self._rows, room)
        self.fields: ViewFields = (
            self.name,
            memory.address,
            memory.dtype,
            shape,
            strides,
            self._first_row,
            paging,
        )

    def _stage(self, filled_tokens: int | None) -> Any:
        array = self._array.detach()
        if self._pages is not None:
            return array[self._pages.tolist()].cpu()
        # Rows that a read doesn't fill must come back as they were.
        if (
            filled_tokens is not None
            and self._first_row is None
            and tuple(array.shape) == self._manifest.shape(self.name, filled_tokens)
        ):
            return sys.modules["torch"].empty(array.shape, dtype=array.dtype, device="cpu")
        return array.cpu()

    def copy_to_device(self) -> None:
        if self._staged is None:
            return
        # This mode may write to tensors that were made in it or outside it, and each thread has its own.
        with sys.modules["torch"].inference_mode():
            if self._pages is None:
                self._array.copy_(self._staged)
            else:
                self._array[self._pages.tolist()] = self._staged.to(self._array.device)


def _bind(
    manifest: Manifest, tensors: Tensors, is_written: bool, filled_tokens: int | None
) -> list[BoundView]:
    if not isinstance(tensors, Mapping):
        raise _checks.invalid("tensors", tensors, "a dict from names to arrays")
    views = [BoundView(manifest, name, given, is_written=is_written) for name, given in tensors.items()]
    for view in views:
        view.locate(filled_tokens)
    return views


def bind_sources(manifest: Manifest, tensors: Tensors) -> list[BoundView]:
    return _bind(manifest, tensors, False, None)


def bind_buffers(manifest: Manifest, tensors: Tensors, filled_tokens: int | None) -> list[BoundView]:
    return _bind(manifest, tensors, True, filled_tokens)


def check_disjoint(buffers: list[BoundView]) -> None:
    refuse_overlap(Target(view.name, view.memory, view.written_pages) for view in buffers)


def fields_of(views: list[BoundView]) -> list[ViewFields]:
    return [view.fields for view in views]
