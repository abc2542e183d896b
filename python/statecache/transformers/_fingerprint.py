"""Digests of tensors' content, worked out once and remembered."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .._checksum import bytes_of, checksum
from .._digests import HASH_THREADS, digest_of, recall, remember
from ._bypass import Bypass

_CHUNK_BYTES = 64 << 20


def plain_tensors(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Opens the tensor subclasses that quantization libraries use."""
    for name, tensor in named:
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.is_meta or hasattr(tensor, "device_mesh"):
            raise Bypass("the model's weights are offloaded, or sharded over processes")
        if hasattr(tensor, "__tensor_flatten__"):
            parts = tensor.__tensor_flatten__()[0]
            yield from plain_tensors((f"{name}.{part}", getattr(tensor, part)) for part in parts)
        elif tensor.is_quantized or tensor.is_sparse:
            raise Bypass("the model has weights in a sparse or torch.ao format")
        else:
            yield name, tensor


def _sha256(tensor: torch.Tensor) -> str:
    state = hashlib.sha256()
    for chunk in bytes_of(tensor).split(_CHUNK_BYTES):
        state.update(chunk.cpu().numpy())
    return state.hexdigest()


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    with ThreadPoolExecutor(HASH_THREADS) as pool:
        digests = list(pool.map(_sha256, tensors.values()))
    return digest_of(
        {
            name: [str(tensor.dtype), list(tensor.shape), digest]
            for (name, tensor), digest in zip(tensors.items(), digests, strict=True)
        }
    )


class Fingerprint:
    """The SHA-256 of a set of tensors, worked out again when their checksum changes. Threads may share it."""

    def __init__(self) -> None:
        self._known: tuple[str, str] | None = None

    def of(self, tensors: Mapping[str, torch.Tensor], origin: Sequence[object] = ()) -> str:
        """`origin` describes the files that the tensors were loaded from. With it, other processes can recall
        the digest, as long as the files and the checksum are the same."""
        summed = checksum(tensors)
        known = self._known
        if known is None or known[0] != summed:
            known = self._known = (summed, self._work_out(tensors, summed, origin))
        return known[1]

    @staticmethod
    def _work_out(tensors: Mapping[str, torch.Tensor], summed: str, origin: Sequence[object]) -> str:
        key = digest_of([origin, summed])[-64:] if origin else None
        if key and (digest := recall(key)):
            return digest
        digest = _digest(tensors)
        if checksum(tensors) != summed:
            raise Bypass("the model's weights changed while they were hashed")
        if key:
            remember(key, digest)
        return digest
