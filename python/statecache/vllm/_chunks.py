"""The chunks of vLLM's host pool, as keyed blocks. Every call blocks, and a fault in one is a miss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np
import torch

import statecache

from .._digests import digest_of
from .._guard import Guard, log
from .._nan import has_nan_unless_f32
from .._options import Options

_Value = TypeVar("_Value")

_MAX_KEYS_IN_CALL = 1024
_MAX_BYTES_IN_READ = 64 << 20  # what one timeout covers, and what a fault can cost of the chunks before it


@dataclass(frozen=True)
class Chunk:
    key: str
    slot: int  # in the host pool
    parent: str = ""
    floats: torch.dtype | None = None  # what its bytes are, as far as that is known


def manifest_of(
    identity: dict[str, Any], label: str, offloading: Any, chunk_bytes: int
) -> statecache.Manifest:
    """`offloading` is vLLM's OffloadingConfig. A chunk holds every rank's pages, as vLLM lays them out."""
    parallel = offloading.parallel
    layout = [
        [(group.tokens_per_block, group.layer_names) for group in offloading.groups],
        (parallel.tp_size, parallel.pp_size, parallel.pcp_size, parallel.dcp_size),
        (offloading.cache.tokens_per_hash, offloading.cache.blocks_per_chunk),
        (offloading.replicated_layout, offloading.canonical_layout, offloading.kv_cache_layout),
    ]
    # One row for each token where the bytes allow it, so that the daemon's figures count tokens.
    rows = math.gcd(chunk_bytes, offloading.groups[0].tokens_per_block * offloading.cache.blocks_per_chunk)
    tensor = {"name": "chunk", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", chunk_bytes // rows]}
    return statecache.Manifest(
        {
            "version": 1,
            "label": label,
            "identity": identity | {"extra": identity["extra"] | {"chunks": digest_of(layout)}},
            "block_tokens": rows,
            "tensors": [tensor],
        }
    )


class ChunkStore:
    """Threads may share it."""

    def __init__(self, options: Options, manifest: statecache.Manifest, host_pool: memoryview) -> None:
        self._client = options.client()
        log.info(
            "statecache: using the daemon at %r, with the manifest %s", self._client.address, manifest.id[:12]
        )
        self._manifest = manifest
        self._guard = Guard()
        self._pool = np.asarray(host_pool).view(np.uint8).reshape(len(host_pool), manifest.block_tokens, -1)

    def probe(self, keys: Sequence[str]) -> set[str]:
        """Those that are stored."""
        tokens = self._attempt(lambda: self._client.probe_blocks(self._manifest, keys)) or ()
        return {key for key, count in zip(keys, tokens, strict=False) if count}

    def read(self, chunks: Sequence[Chunk]) -> int:
        """How many of the first chunks were filled. Nothing writes to the pool once this returns."""
        filled = 0

        def fill() -> None:
            nonlocal filled
            count = min(max(_MAX_BYTES_IN_READ // self._pool[0].nbytes, 1), _MAX_KEYS_IN_CALL)
            for start in range(0, len(chunks), count):
                batch = chunks[start : start + count]
                hits = self._client.get_blocks(self._manifest, [chunk.key for chunk in batch])
                try:
                    found = takewhile(lambda hit: hit.tokens > 0, hits)
                    buffers = ({"chunk": self._pool[chunk.slot]} for chunk in batch)
                    reads = list(zip(found, buffers, strict=False))
                    try:
                        self._client.read_blocks(reads)
                        filled += len(reads)
                    except statecache.Error as error:
                        if error.code != statecache.ErrorCode.DAMAGED:
                            raise
                        # The chunks before the damaged one are still a hit.
                        for hit, buffer in reads:
                            hit.read(buffer)
                            filled += 1
                    if len(reads) < len(batch):
                        return
                finally:
                    for hit in hits:
                        hit.release()

        self._attempt(fill)
        return filled

    def write(self, chunks: Sequence[Chunk]) -> bool:
        return self._attempt(lambda: self._write(chunks)) or False

    def close(self) -> None:
        """vLLM unmaps the pool next, and can't while an array refers to it."""
        del self._pool

    def _write(self, chunks: Sequence[Chunk]) -> bool:
        blocks = []
        for chunk in chunks:
            rows = self._pool[chunk.slot]
            if chunk.floats is not None and has_nan_unless_f32(
                torch.from_numpy(rows).view(-1).view(chunk.floats)
            ):
                self._guard.warn_once("this engine computed state with NaN, which isn't stored")
                return False
            blocks.append(statecache.KeyedBlock(chunk.key, len(rows), {"chunk": rows}, chunk.parent))
        self._client.put_blocks(self._manifest, blocks)
        return True

    def _attempt(self, call: Callable[[], _Value]) -> _Value | None:
        try:
            return self._guard.attempt(call)
        except Exception:
            log.exception("statecache: a transfer failed")
            return None
