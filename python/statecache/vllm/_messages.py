"""What the scheduler and the workers tell each other. vLLM pickles it."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1 import base

import statecache

MAX_PAGES = 1 << 17  # a prompt's limit on marks


@dataclass(frozen=True)
class Prefix:
    tokens: np.ndarray[Any, np.dtype[np.uint32]]
    media: tuple[tuple[int, int, str], ...]  # position, length and the content's digest
    salt: str
    adapter: tuple[str, str] | None = None  # its path, and the digest that went into the salt

    def prompt(self, align: int) -> statecache.Prompt:
        """Kernels pack a page as they like, so prompts must never share a part of one. A mark on each sees
        to that, and carries the media that the page touches."""
        length = min(len(self.tokens) // align, MAX_PAGES) * align
        digests = [
            hashlib.sha256(self.tokens[start : start + align].data) for start in range(0, length, align)
        ]
        for item in self.media:
            position, size, _ = item
            for digest in digests[position // align : (position + size - 1) // align + 1]:
                digest.update(ascii(item).encode())
        marks = [
            statecache.MediaMark(page * align, align, each.digest()) for page, each in enumerate(digests)
        ]
        return statecache.Prompt(self.tokens[:length], self.salt, marks)


@dataclass(frozen=True)
class Pages:
    """A run of one group's block table."""

    first: int
    ids: list[int]


@dataclass(frozen=True)
class Load:
    request_id: str
    lease_id: bytes
    pages: list[Pages]  # for each group


@dataclass(frozen=True)
class Save:
    number: int
    prefix: Prefix
    pages: list[Pages]


@dataclass
class Orders(base.KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)


@dataclass
class EndedSaves(base.KVConnectorWorkerMetadata):
    ranks: Counter[int]  # by a save's number, how many ranks are done with its pages

    def aggregate(self, other: "EndedSaves") -> "EndedSaves":
        return EndedSaves(self.ranks + other.ranks)


@dataclass
class RankManifest(base.KVConnectorHandshakeMetadata):
    json: str | None  # None: the rank can't be sure of its weights
