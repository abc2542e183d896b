"""LMCache's chunks as keyed blocks. Every call blocks, and a fault in one is a miss."""

import functools
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

import statecache

from .._guard import Guard
from .._terms import user_salt_of
from ._layouts import Layout, MemoryObject, Shapes, layout_of
from ._options import PluginOptions
from ._outcomes import Outcomes

_Value = TypeVar("_Value")

_MAX_KEYS_IN_CALL = 4096
_MAX_LAYOUTS = 256
_MAX_READERS = 4


@dataclass(frozen=True)
class Chunk:
    layout: Layout
    key: bytes
    salt: str = ""  # the user's, which the key hides


def block_key(*fields: object) -> bytes:
    """A digest of the fields, in which no field's text can pass for another's."""
    return hashlib.sha256(json.dumps(fields, default=lambda field: {"repr": repr(field)}).encode()).digest()


class ChunkStore:
    """Threads may share it."""

    def __init__(self, given: Mapping[str, Any], section: str, unkeyed: Sequence[str]) -> None:
        options = PluginOptions.parse(given, section)
        options.require_identity(unkeyed)
        # Bad values are refused now, and not at the first request.
        layout_of(options, next(iter(options.attention_models), "model"), [(2, 1, 1, 32)], [torch.float16])
        self._client = options.client()
        self.outcomes = Outcomes(self._client.report)
        self.report = self._client.report
        self._layouts = functools.lru_cache(_MAX_LAYOUTS)(functools.partial(layout_of, options))
        self._guard = Guard()
        self._readers = ThreadPoolExecutor(min(_MAX_READERS, os.cpu_count() or 1), "statecache-read")

    def layout(self, model: str, shapes: Shapes, dtypes: Sequence[Any]) -> Layout:
        return self._layouts(model, tuple(map(tuple, shapes)), tuple(dtypes))

    def probe(self, chunks: Sequence[Chunk], *, counts_losses: bool = False) -> list[int]:
        """The tokens of each that is stored, or 0."""
        call = functools.partial(self._client.probe_blocks, counts_losses=counts_losses)
        return [tokens or 0 for tokens in self._ask(call, chunks)]

    def lease(self, chunks: Sequence[Chunk]) -> list[statecache.Hit | None]:
        """The caller releases the hits."""
        call = functools.partial(self._client.get_blocks, is_reported=True)
        return [hit if hit and hit.tokens else None for hit in self._ask(call, chunks)]

    def read(
        self, chunks: Sequence[Chunk], hits: Sequence[statecache.Hit | None], targets: Sequence[MemoryObject]
    ) -> list[bool]:
        """Whether each target was filled. Nothing writes to any of them once this returns."""
        reads = [self._readers.submit(self._read, *each) for each in zip(chunks, hits, targets, strict=True)]
        return [read.result() for read in reads]

    def write(
        self, chunks: Sequence[Chunk], sources: Sequence[MemoryObject], sequences: Sequence[Hashable]
    ) -> int | None:
        """The bytes sent, or None if a chunk failed.

        LMCache names no parents, so a chunk's is taken to be the one before it with the same entry in
        `sequences`. Without that, eviction would start with a prompt's first chunk, which all the rest need.
        """
        parents: dict[Hashable, bytes] = {}
        sent_bytes = 0
        for chunk, source, sequence in zip(chunks, sources, sequences, strict=True):
            result = self._attempt(self._write, chunk, parents.get(sequence, b""), source)
            if result is None:
                return None
            parents[sequence] = chunk.key
            sent_bytes += result.sent_bytes
        return sent_bytes

    def close(self) -> None:
        self._readers.shutdown()
        self.outcomes.close()

    def _ask(
        self, call: Callable[[statecache.Manifest, list[bytes]], list[_Value]], chunks: Sequence[Chunk]
    ) -> list[_Value | None]:
        places = defaultdict(list)
        for place, chunk in enumerate(chunks):
            places[chunk.layout.manifest].append(place)
        answers: list[_Value | None] = [None] * len(chunks)
        for manifest, all_places in places.items():
            for start in range(0, len(all_places), _MAX_KEYS_IN_CALL):
                batch = all_places[start : start + _MAX_KEYS_IN_CALL]
                found = self._attempt(call, manifest, [chunks[place].key for place in batch])
                for place, answer in zip(batch, found or (), strict=False):
                    answers[place] = answer
        return answers

    def _write(self, chunk: Chunk, parent: bytes, source: MemoryObject) -> statecache.PutResult | None:
        if chunk.layout.has_nan(source):
            self._guard.warn_once("a chunk has NaN, and such chunks aren't stored")
            return None
        return self._client.put_blocks(
            chunk.layout.manifest,
            [chunk.layout.block(chunk.key, parent, source)],
            user_salt=user_salt_of(chunk.salt),
        )[0]

    def _read(self, chunk: Chunk, hit: statecache.Hit | None, target: MemoryObject) -> bool:
        return bool(self._attempt(self._fill, chunk, hit, target))

    def _fill(self, chunk: Chunk, hit: statecache.Hit | None, target: MemoryObject) -> bool:
        if hit is not None:
            try:
                chunk.layout.read(hit, target)
            except statecache.Error as error:
                # The block usually outlives a lease that expired or went with its connection.
                if error.code != statecache.ErrorCode.LEASE_GONE:
                    raise
            else:
                return True
        with self._client.get_blocks(chunk.layout.manifest, [chunk.key], is_reported=True)[0] as fresh:
            if fresh.tokens:
                chunk.layout.read(fresh, target)
            return fresh.tokens > 0

    def _attempt(self, call: Callable[..., _Value], *arguments: object) -> _Value | None:
        return self._guard.attempt_or_log(lambda: call(*arguments))
