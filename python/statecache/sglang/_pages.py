"""Where a page of each of SGLang's host pools lies, as a manifest's tensors.

A page is named by the index of its first slot. The arrays are views of the pool, so nothing is copied, unless
a pool shows its pages in no other way.
"""

import ctypes
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from .._model_config import DTYPES
from .._nan import has_nan

Arrays = dict[str, Any]

# For each layout, a buffer as [page, token, layer, head, value].
_BY_PAGE = {
    "layer_first": lambda buffer, tokens: buffer.unflatten(1, (-1, tokens)).permute(1, 2, 0, 3, 4),
    "page_first": lambda buffer, tokens: buffer.unflatten(0, (-1, tokens)),
    "page_first_direct": lambda buffer, tokens: buffer.permute(0, 2, 1, 3, 4),
    "page_head": lambda buffer, tokens: buffer.permute(0, 2, 3, 1, 4),
}


class Pages:
    """Threads may share it."""

    def __init__(self, pool: Any) -> None:
        self.slots: int = l3_page_span(pool)  # of a page
        self.tokens = self.slots  # of a page's block
        self._pool = pool

    def tensors(self) -> list[dict[str, Any]]:
        """For the manifest. Unless a subclass knows better, they are exact bytes."""
        return [
            {"name": name, "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", *array.shape[1:]]}
            for name, array in self.buffers(0).items()
        ]

    def buffers(self, index: int) -> Arrays:
        """To read a page into. Pass them to `finish_read` once they are valid."""
        raise NotImplementedError

    def finish_read(self, index: int, buffers: Arrays) -> None:
        pass

    def sources(self, index: int) -> Arrays | None:
        """None if the page has NaN."""
        return self.buffers(index)


class _Attention(Pages):
    """Keys and values, or MLA's latents, in their own dtype so that they can be quantized."""

    def __init__(self, pool: Any, by_role: dict[str, Any], fp8: torch.dtype | None) -> None:
        super().__init__(pool)
        self._fp8 = fp8
        self._by_role = {
            role: _BY_PAGE[pool.layout](
                buffer if str(buffer.dtype) in DTYPES else buffer.view(torch.uint8), self.slots
            )
            for role, buffer in by_role.items()
        }

    def tensors(self) -> list[dict[str, Any]]:
        return [
            {
                "name": role,
                "role": role,
                "dtype": DTYPES.get(str(pages.dtype), "u8"),
                "shape": ["prefix_tokens", *pages.shape[2:]],
            }
            for role, pages in self._by_role.items()
        ]

    def buffers(self, index: int) -> Arrays:
        return {role: pages[index // self.slots] for role, pages in self._by_role.items()}

    def sources(self, index: int) -> Arrays | None:
        arrays = self.buffers(index)
        # A token's NaN spreads to all of its later layers, so the last one tells.
        last_layers = (array[:, -1] for array in arrays.values())
        floats = (
            each.view(self._fp8 or torch.uint8) if each.dtype == torch.uint8 else each for each in last_layers
        )
        return None if any(each.is_floating_point() and has_nan(each) for each in floats) else arrays


class _Recurrent(Pages):
    """A Mamba pool's slot, with any side states. It is never quantized."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        self.tokens = 1

    def buffers(self, index: int) -> Arrays:
        states = enumerate(self._states(index))
        return {f"state.{number}.{state.dtype}": _bytes_in_one_row(state) for number, state in states}

    def sources(self, index: int) -> Arrays | None:
        is_sound = not any(state.is_floating_point() and has_nan(state) for state in self._states(index))
        return self.buffers(index) if is_sound else None

    def _states(self, index: int) -> list[Any]:
        return [state for state in self._pool._iter_page_tensors(index) if state.numel()]


def _bytes_in_one_row(state: Any) -> Any:
    return torch.atleast_1d(state).view(torch.uint8).unsqueeze(0)


def _flattened(items: Any) -> Iterator[int]:
    for item in items:
        yield from item if isinstance(item, list | tuple) else [item]


class _Addressed(Pages):
    """Any pool that gives the addresses of a page's pieces."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        self.tokens = math.gcd(self.slots, *(size for _, size in self._pieces(0)))

    def buffers(self, index: int) -> Arrays:
        pieces = ((ctypes.c_uint8 * size).from_address(address) for address, size in self._pieces(index))
        return {
            f"piece.{number}": np.asarray(piece).reshape(self.tokens, -1)
            for number, piece in enumerate(pieces)
        }

    def _pieces(self, index: int) -> list[tuple[int, int]]:
        addresses, sizes = self._pool.get_page_buffer_meta(torch.arange(index, index + self.slots))
        pieces = zip(_flattened(addresses), _flattened(sizes), strict=True)
        return [(address, size) for address, size in pieces if size]


class _Copied(Pages):
    """Any other pool, through the copy that SGLang's own file back end makes."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        page = pool.get_dummy_flat_data_page()
        self._dtype, self._bytes = page.dtype, page.nbytes
        self.tokens = math.gcd(self.slots, self._bytes)

    def buffers(self, index: int) -> Arrays:
        return {"page": torch.empty(self.tokens, self._bytes // self.tokens, dtype=torch.uint8)}

    def finish_read(self, index: int, buffers: Arrays) -> None:
        self._pool.set_from_flat_data_page(index, buffers["page"].view(-1).view(self._dtype))

    def sources(self, index: int) -> Arrays | None:
        return {"page": self._pool.get_data_page(index).view(torch.uint8).reshape(self.tokens, -1)}


class _Marker(Pages):
    """For a pool without bytes, which only names the pages of other pools."""

    def buffers(self, index: int) -> Arrays:
        return {"marker": np.zeros((self.tokens, 1), np.uint8)}


def pages_of(pool: Any, fp8: torch.dtype | None) -> Pages:
    """`fp8` is what a pool of keys and values means by bytes, if that is known."""
    # By exact class, since a subclass may keep more of a page elsewhere, such as its scales.
    kind = type(pool)
    if kind is LogicalHostPool or getattr(pool, "layer_num", None) == 0:
        return _Marker(pool)
    if kind is MambaPoolHost:
        return _Recurrent(pool)
    if kind in (MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost) and pool.layout in _BY_PAGE:
        return _Attention(pool, {"key": pool.k_buffer, "value": pool.v_buffer}, fp8)
    if kind is MLATokenToKVPoolHost and pool.layout in _BY_PAGE:
        return _Attention(pool, {"rows": pool.kv_buffer}, None)  # its fp8 rows hold scales and bf16 too
    try:
        return _Addressed(pool)
    except (AttributeError, NotImplementedError, ValueError):  # how pools say that a layout has no addresses
        return _Copied(pool)
