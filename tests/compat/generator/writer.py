"""Puts the fixtures' state through a daemon, and describes the reads that find it."""

import time
import zlib

import numpy as np
import spec
import torch
from models import MANIFESTS, prompt

import statecache as sc

TORCH_DTYPES = dict(
    zip(
        ["f64", "f32", "f16", "bf16", "i32", "u32", "i64", "u8"],
        ["float64", "float32", "float16", "bfloat16", "int32", "uint32", "int64", "uint8"],
        strict=True,
    )
)


def native(given):
    return sc.Prompt(given["tokens"], given["salt"], [sc.MediaMark(*mark) for mark in given["marks"]])


def state_of(manifest, given, length):
    """What a hit of that length holds. Each row follows from the tokens up to it."""

    def values(name, tokens, shape):
        seed = zlib.crc32(repr([name, given["salt"], [row[:tokens] for row in given["tokens"]]]).encode())
        # Channels differ in their means, so that the transform centers them.
        means = 20 + 40 * (np.arange(np.prod(shape, dtype=int)).reshape(shape) % 5)
        return means + np.random.default_rng(seed).uniform(0, 16, shape)

    tensors = {}
    for tensor in manifest.tensors:
        shape, axis = list(manifest.shape(tensor.name, length)), tensor.token_axis
        if axis is None:
            array = values(tensor.name, length, shape)
        else:
            step = tensor.shape[axis].n if tensor.shape[axis].kind == "prefix_tokens_div" else 1
            count = shape.pop(axis)
            count = min(count, tensor.window - 1) if tensor.window else count
            ends = range(step, length + 1, step)[-count:]
            array = np.stack([values(tensor.name, end, shape) for end in ends], axis)
        if length >= tensor.due_at_tokens:
            tensors[tensor.name] = torch.from_numpy(array).to(getattr(torch, TORCH_DTYPES[tensor.dtype]))
    return tensors


class Writer:
    def __init__(self, daemon):
        self.daemon = daemon
        self.encodings = set()

    def client(self, namespace, name="writer"):
        return self.daemon.client(namespace=namespace, name=name, lookup_timeout=60)

    def put(self, name, given, namespace="default", without="", writer="writer", sync=True, **terms):
        manifest = sc.Manifest(MANIFESTS[name])
        tensors = state_of(manifest, given, len(given["tokens"][0]))
        tensors.pop(without, None)
        self.client(namespace, writer).put(manifest, native(given), tensors, sync=sync, **terms)

    def put_block(self, key, given, parent=""):
        manifest, length = sc.Manifest(MANIFESTS["cache_types"]), len(given["tokens"][0])
        block = sc.KeyedBlock(key, length, state_of(manifest, given, length), parent)
        self.client("default").put_blocks(manifest, [block], sync=True)

    def put_batch(self, names, are_linked, **terms):
        """Keyed blocks that share a file. Returns their reads."""
        manifest = sc.Manifest(MANIFESTS["plain"])
        sizes = {key: 1 + number % manifest.block_tokens for number, key in enumerate(names)}
        prompts = {key: prompt(sizes[key], 1000 + number) for number, key in enumerate(names)}
        parents = ["", *names[:-1]] if are_linked else [""] * len(names)
        blocks = [
            sc.KeyedBlock(key, sizes[key], state_of(manifest, prompts[key], sizes[key]), parents[number])
            for number, key in enumerate(names)
        ]
        self.client("default").put_blocks(manifest, blocks, sync=True, **terms)
        return [self.read("plain", prompts[key], sizes[key], key=key) for key in names]

    def put_chat(self, name, turns):
        """A token a turn, until they are merged. Returns reads whose ids a rebuild keeps."""
        merged = self.daemon.admin.stats()["merged_files"]
        for length in range(1, turns + 1):
            self.put(name, prompt(length), "chat")
        self.settle()
        while self.daemon.admin.stats()["merged_files"] == merged:
            self.read(name, prompt(turns), turns, "chat")
        # Later turns have deleted these turns' ends from the bucket.
        notes = {"only": "store", "stays_local": True}
        return [self.read(name, prompt(length), length, "chat", **notes) for length in (9, 17)]

    def settle(self):
        while any(map(self.daemon.admin.stats().get, ["s3_queued_uploads", "s3_pending_clears"])):
            time.sleep(0.05)

    def read(self, name, given, tokens, namespace="default", key=None, **notes):
        """Checks a read against what was put, and its key against the docs, and describes it."""
        manifest, client = sc.Manifest(MANIFESTS[name]), self.client(namespace)
        hit = client.get_blocks(manifest, [key])[0] if key else client.lookup(manifest, native(given))
        assert hit.tokens == tokens, (name, hit)
        read = {"namespace": namespace, "manifest": name} | ({"key": key} if key else {"prompt": given})
        read |= {"tokens": tokens, "reason": str(hit.reason), "tensors": {}} | notes
        if not tokens:
            return read
        if key:
            node = spec.block_node(namespace, MANIFESTS[name], key)
        else:
            starts = range(1, hit.matched_tokens + 1)
            keys = [spec.prefix_key(namespace, MANIFESTS[name], given, length) for length in starts]
            (node,) = [candidate for candidate in keys if candidate.hex() == hit.prefix_id]
        assert node.hex() == hit.prefix_id
        put = {
            name: tensor for name, tensor in state_of(manifest, given, tokens).items() if hit.has_tensor(name)
        }
        got = {name: torch.zeros_like(tensor) for name, tensor in put.items()}
        hit.read(got)
        hit.read_stored(list(got), lambda segment: self.encodings.add((str(segment.type), segment.transform)))
        for tensor in (tensor for tensor in manifest.tensors if tensor.name in got):
            data, wanted = got[tensor.name], put[tensor.name].double()
            is_lossy = name in ("cache_types", "transformed", "bounded", "batched")
            assert (data.double() - wanted).norm() <= (0.15 if is_lossy else 0) * wanted.norm(), tensor.name
            raw = data.flatten().view(torch.uint8).numpy().tobytes() if data.numel() else b""
            read["tensors"][tensor.name] = {"shape": list(data.shape), "sha256": spec.sha256(raw).hex()}
        hit.release()
        return read | {"prefix_id": node.hex()}
