"""What the scheduler and the workers tell each other. vLLM pickles it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1 import base

import statecache

from .._terms import Terms


@dataclass(frozen=True)
class Prefix:
    tokens: np.ndarray[Any, np.dtype[np.uint32]]
    media: tuple[tuple[int, int, str], ...]  # position, length and the content's digest
    salt: str
    terms: Terms
    adapter: tuple[str, str] | None = None  # its path, and the digest that went into the salt

    def prompt(self) -> statecache.Prompt:
        """The client cuts it to whole pages, as our manifests ask."""
        return statecache.Prompt(self.tokens, self.salt, [statecache.MediaMark(*each) for each in self.media])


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
    """For one step."""

    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    # Earlier saves whose pages this step may write to. A worker must know before the step starts.
    cancelled: list[int] = field(default_factory=list)
    wants_manifests: bool = False


@dataclass
class Report(base.KVConnectorWorkerMetadata):
    """Of one step, from one rank or several."""

    ended_saves: Counter[int] = field(default_factory=Counter)  # by number, the ranks that are done with it
    failed_saves: set[int] = field(default_factory=set)
    load_seconds: list[tuple[str, float]] = field(default_factory=list)  # for each request and rank
    # By pipeline and tensor rank. None: the rank can't be sure of its weights.
    manifests: dict[tuple[int, int], list[str] | None] = field(default_factory=dict)

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.ended_saves + other.ended_saves,
            self.failed_saves | other.failed_saves,
            self.load_seconds + other.load_seconds,
            self.manifests | other.manifests,
        )
