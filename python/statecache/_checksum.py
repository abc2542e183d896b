"""Tells an adapter that a model's weights have been edited in memory."""

import hashlib
from collections.abc import Iterator, Mapping

import torch

_SUMMED_WORDS = 1021  # a prime, so that a tensor's own rows and columns don't line up with the sums'


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def _sums(content: torch.Tensor) -> Iterator[torch.Tensor]:
    """Lays bytes out as a matrix of 64-bit words, and sums its rows and its columns. Either alone would miss
    swapped values and pairs of flipped signs. What doesn't fill a row is given as it is."""
    whole = len(content) - len(content) % (8 * _SUMMED_WORDS)
    yield content[whole:]
    if whole:
        aligned = content[:whole].clone() if content.storage_offset() % 8 else content[:whole]
        words = aligned.view(torch.int64).view(-1, _SUMMED_WORDS)
        yield from _sums(words.sum(1).view(torch.uint8))
        yield words.sum(0).view(torch.uint8)


def checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """Covers every byte at the speed of the tensors' devices. It detects an edit, and identifies nothing."""
    first_names: dict[int, str] = {}  # tied weights are read once
    sums: dict[torch.device, list[torch.Tensor]] = {}
    layout = []
    for name, tensor in tensors.items():
        first_name = first_names.setdefault(id(tensor), name)
        layout.append((name, first_name, tensor.dtype, tensor.shape, tensor.stride()))
        if first_name == name:
            # In the order of its memory, so that a transposed weight isn't copied.
            stored = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
            sums.setdefault(tensor.device, []).extend(_sums(bytes_of(stored)))
    state = hashlib.sha256(repr(layout).encode())
    for parts in sums.values():
        state.update(torch.cat(parts).cpu().numpy())
    return state.hexdigest()
