"""Manifests, and caches in the layouts that engines use."""

import uuid

import torch

import statecache
from statecache.gpu._placement import DTYPES

DTYPE_OF = {name: dtype for dtype, name in DTYPES.items()}


def manifest_of(*tensors, **fields):
    identity = {"weights": uuid.uuid4().hex}
    return statecache.Manifest({"version": 1, "identity": identity, "tensors": list(tensors)} | fields)


def rows(name, dtype="f16", heads=2, values=32, **fields):
    return {"name": name, "role": "key", "dtype": dtype, "shape": [heads, "prefix_tokens", values]} | fields


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def assert_same_bits(ours, theirs, context=None):
    assert torch.equal(bits(ours), bits(theirs)), context


def random_values(shape, dtype):
    """Channels have means of their own, as real keys do."""
    if not dtype.is_floating_point:
        return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
    return (torch.randn(shape) + 3 * torch.randn(shape[-1])).to(dtype)


def store(client, manifest, tokens):
    """Puts random state, and gives it."""
    state = {
        spec.name: random_values(manifest.shape(spec.name, tokens), DTYPE_OF[spec.dtype])
        for spec in manifest.tensors
    }
    client.put(manifest, list(range(tokens)), state)
    return state
