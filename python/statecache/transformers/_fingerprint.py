"""Digests of tensors' content, worked out once and remembered."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .._digests import HASH_THREADS, digest_of, recall, remember
from ._bypass import Bypass

_CHUNK_BYTES = 64 << 20
_SUMMED_BYTES = 4096
_SAMPLES = 64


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


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def _sha256(tensor: torch.Tensor) -> str:
    state = hashlib.sha256()
    for chunk in _bytes_of(tensor).split(_CHUNK_BYTES):
        state.update(chunk.cpu().numpy())
    return state.hexdigest()


def _sums(tensor: torch.Tensor) -> str:
    """Covers every byte at the speed of the tensor's device. It detects an edit, and identifies nothing."""
    content = _bytes_of(tensor)
    whole = len(content) // _SUMMED_BYTES * _SUMMED_BYTES if content.storage_offset() % 8 == 0 else 0
    sums = content[:whole].view(torch.int64).view(-1, _SUMMED_BYTES // 8).sum(1) if whole else content[:0]
    return _sha256(sums) + _sha256(content[whole:])


def _described(tensors: Mapping[str, torch.Tensor], digests: Iterable[str]) -> str:
    return digest_of(
        {
            name: [str(tensor.dtype), list(tensor.shape), digest]
            for (name, tensor), digest in zip(tensors.items(), digests, strict=True)
        }
    )


def _stamp(tensors: Mapping[str, torch.Tensor]) -> object:
    """Quick, and changes when a tensor is replaced or written. Samples show writes through `.data`."""
    places = []
    samples: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for name, tensor in tensors.items():
        places.append(
            (name, tensor.data_ptr(), tensor.shape, 0 if tensor.is_inference() else tensor._version)
        )
        if count := min(tensor.numel(), _SAMPLES):
            span = sum(
                (extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            sample = tensor.as_strided((count,), (span // max(count - 1, 1),))
            samples.setdefault((tensor.device, tensor.dtype), []).append(sample)
    with torch.no_grad():
        return places, [(kind, _sha256(torch.cat(parts))) for kind, parts in samples.items()]


class Fingerprint:
    """The SHA-256 of a set of tensors, worked out again only when they change."""

    def __init__(self) -> None:
        self._known: tuple[object, str] | None = None

    def of(self, tensors: Mapping[str, torch.Tensor], origin: Sequence[object] = ()) -> str:
        """`origin` describes the files that the tensors were loaded from. With it, other processes can recall
        the digest, as long as the files are the same and the tensors' sums show no edit since loading."""
        stamp = _stamp(tensors)
        known = self._known
        if known is None or known[0] != stamp:
            known = self._known = (stamp, self._work_out(tensors, origin))
        return known[1]

    @staticmethod
    def _work_out(tensors: Mapping[str, torch.Tensor], origin: Sequence[object]) -> str:
        key = digest_of([origin, _described(tensors, map(_sums, tensors.values()))])[-64:] if origin else None
        if key and (digest := recall(key)):
            return digest
        with ThreadPoolExecutor(HASH_THREADS) as pool:
            digest = _described(tensors, pool.map(_sha256, tensors.values()))
        if key:
            remember(key, digest)
        return digest
