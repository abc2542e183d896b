"""The chunks of vLLM's host pool, as keyed blocks. Every call blocks, and a fault in one is a miss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch

import statecache

from .._blocks import BlockStore
from .._digests import digest_of
from .._guard import Guard, log
from .._nan import has_nan_unless_f32
from .._notes import NOTE, Notes
from .._terms import Terms


@dataclass(frozen=True)
class Chunk:
    key: str
    slot: int  # in the host pool
    parent: str = ""
    floats: torch.dtype | None = None  # what its bytes are, as far as that is known
    note: object = None  # what announces it


def rows_of(offloading: Any, chunk_bytes: int) -> int:
    """One for each token where the bytes allow it, so that the daemon's figures count tokens."""
    return math.gcd(chunk_bytes, offloading.groups[0].tokens_per_block * offloading.cache.blocks_per_chunk)


def manifest_of(
    identity: dict[str, Any], label: str, offloading: Any, chunk_bytes: int, notes: Notes | None
) -> statecache.Manifest:
    """`offloading` is vLLM's OffloadingConfig. A chunk holds every rank's pages, as vLLM lays them out."""
    parallel = offloading.parallel
    layout = [
        [(group.tokens_per_block, group.layer_names) for group in offloading.groups],
        (parallel.tp_size, parallel.pp_size, parallel.pcp_size, parallel.dcp_size),
        (offloading.cache.tokens_per_hash, offloading.cache.blocks_per_chunk),
        (offloading.replicated_layout, offloading.canonical_layout, offloading.kv_cache_layout),
    ]
    rows = rows_of(offloading, chunk_bytes)
    tensor = {"name": "chunk", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", chunk_bytes // rows]}
    return statecache.Manifest(
        {
            "version": 1,
            "label": label,
            "identity": identity | {"extra": identity["extra"] | {"chunks": digest_of(layout)}},
            "block_tokens": rows,
            "tensors": [tensor] if notes is None else [tensor, notes.tensor()],
        }
    )


class ChunkStore:
    """Threads may share it."""

    def __init__(
        self,
        client: statecache.Client,
        manifest: statecache.Manifest,
        host_pool: memoryview,
        notes: Notes | None,
    ) -> None:
        log.info("statecache: using the daemon at %r, with the manifest %s", client.address, manifest.id[:12])
        self.manifest = manifest
        self._blocks = BlockStore(client, manifest, Guard())
        self._notes = notes
        self._pool = np.asarray(host_pool).view(np.uint8).reshape(len(host_pool), manifest.block_tokens, -1)

    def probe(self, keys: Sequence[str], counts_losses: bool) -> set[str]:
        """Those that are stored."""
        return set(compress(keys, self._blocks.probe(keys, counts_losses=counts_losses)))

    def read(self, chunks: Sequence[Chunk]) -> int:
        """How many of the first chunks were filled. Nothing writes to the pool once this returns."""
        keys = [chunk.key for chunk in chunks]
        return self._blocks.read(keys, lambda index: {"chunk": self._pool[chunks[index].slot]})

    def write(self, chunks: Sequence[Chunk], terms: Terms) -> bool:
        return self._blocks.write(len(chunks), lambda index: self._block_of(chunks[index]), terms) == len(
            chunks
        )

    def close(self) -> None:
        """vLLM unmaps the pool next, and can't while an array refers to it."""
        del self._pool

    def _block_of(self, chunk: Chunk) -> statecache.KeyedBlock | None:
        rows = self._pool[chunk.slot]
        if chunk.floats is not None and has_nan_unless_f32(
            torch.from_numpy(rows).view(-1).view(chunk.floats)
        ):
            return None
        note = {} if self._notes is None else {NOTE: self._notes.pack(chunk.note)}
        return statecache.KeyedBlock(chunk.key, len(rows), {"chunk": rows} | note, chunk.parent)
