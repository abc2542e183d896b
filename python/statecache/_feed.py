"""What a namespace holds under some manifests: a snapshot, and then each change."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _checks, _native
from ._exclusive import ClosedOnExit, Exclusive
from ._prompt import MediaMark


class ChangeKind(enum.StrEnum):
    """What a Change says."""

    RESET = enum.auto()  # forget every block: a snapshot follows
    STORED = enum.auto()  # it comes after its parent, and replaces any block with its id
    REMOVED = enum.auto()  # only `part` and `id` are set; it may name a block that was never told of


@dataclass(frozen=True, eq=False)
class Change:
    """One block: a keyed block, or those tokens of a prompt that one put added within one `block_tokens`."""

    kind: ChangeKind
    part: int  # which of the feed's manifests
    id: str
    parent: str | None  # the block with the token before its first, or a keyed block's parent
    begin_token: int  # 0 for a keyed block
    end_token: int
    # Empty unless it is of a prompt with the feed's salt. Position after position, each with its whole batch.
    token_ids: np.ndarray[Any, np.dtype[np.uint32]]
    marks: tuple[MediaMark, ...]  # those that start among them
    note: bytes  # its rows of the tensor "statecache.note", if the manifest has one


_KINDS = list(ChangeKind)


class Feed(ClosedOnExit):
    """From `Client.watch`. It has a connection of its own."""

    def __init__(self, native: _native.Feed) -> None:
        self._native = Exclusive(native, "feed")

    def read(self, *, timeout: float | None = None) -> list[Change]:
        """The next changes, without waiting for any.

        The first is a reset, and so is the first after a failure, after a restart of the daemon, or for a
        reader that has fallen behind.
        """
        with self._native.use() as native:
            changes = native.read(_checks.timeout(timeout))
        return [
            Change(
                _KINDS[kind],
                part,
                block,
                parent if parent.strip("0") else None,
                begin,
                end,
                np.frombuffer(token_ids, np.uint32),
                tuple(MediaMark(*mark) for mark in marks),
                note,
            )
            for kind, part, block, parent, begin, end, token_ids, marks, note in changes
        ]

    @property
    def is_current(self) -> bool:
        """Whether the last `read` brought the reader up to date."""
        with self._native.use() as native:
            return native.is_current()

    def close(self) -> None:
        """Closes its connection."""
        self._native.close()
