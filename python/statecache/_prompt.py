"""What state is keyed by, and how far a prompt matched."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from . import _checks
from ._arrays import Array, integers

PromptFields = tuple[tuple[bytes, ...], bytes, tuple[tuple[int, int, bytes], ...]]
Tokens = Sequence[int] | Sequence[Sequence[int]] | Array


@dataclass(frozen=True)
class MediaMark:
    """Tokens [position, position + length) stand for an image or other media with that digest.

    Prompts with equal tokens and different marks part ways at the mark, and no hit or put ends inside one.
    """

    position: int
    length: int
    digest: bytes | str


class Prompt:
    """Immutable tokens: a list or an integer array, or a row of them for each sequence of a batch.

    Prompts with different salts share nothing. Marks come in order, without overlap.
    """

    def __init__(self, tokens: Tokens, salt: str | bytes = "", marks: Iterable[MediaMark] = ()) -> None:
        rows = np.atleast_2d(integers("tokens", tokens, max_rank=2))
        self._salt = salt
        self._marks = tuple(
            _checks.instance("a mark", mark, MediaMark) for mark in _checks.items("marks", marks)
        )
        self._length: int = rows.shape[1]
        self._fields: PromptFields = (
            tuple(row.tobytes() for row in rows),
            _checks.octets("salt", salt),
            tuple(
                (
                    _checks.count("a mark's position", mark.position),
                    _checks.count("a mark's length", mark.length),
                    _checks.octets("a mark's digest", mark.digest),
                )
                for mark in self._marks
            ),
        )

    @property
    def tokens(self) -> np.ndarray[Any, np.dtype[np.uint32]]:
        """A read-only array with a row for each sequence."""
        sequences = self._fields[0]
        return np.frombuffer(b"".join(sequences), np.uint32).reshape(len(sequences), self._length)

    @property
    def salt(self) -> str | bytes:
        """Empty for none."""
        return self._salt

    @property
    def marks(self) -> tuple[MediaMark, ...]:
        """Where the tokens stand for media."""
        return self._marks

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return self._fields == other._fields if isinstance(other, Prompt) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        return f"<Prompt of {self._length} tokens>"


PromptLike = Prompt | Tokens


def prompt_fields(prompt: PromptLike) -> PromptFields:
    return (prompt if isinstance(prompt, Prompt) else Prompt(prompt))._fields


class StopReason(enum.StrEnum):
    """Why a lookup went no further."""

    COMPLETE = enum.auto()
    UNKNOWN_MANIFEST = enum.auto()
    DIVERGED = enum.auto()
    EVICTED = enum.auto()
    EXPIRED = enum.auto()
    NO_CHECKPOINT = enum.auto()
    INCOMPLETE_WINDOW = enum.auto()
    DAMAGED = enum.auto()


@dataclass(frozen=True)
class Match:
    """How far a prompt matched."""

    tokens: int  # the prefix that can be restored; 0 on a miss. Never shorten it.
    matched_tokens: int  # how far the prompt follows any known prefix
    reason: StopReason
    prefix_id: str | None  # names the last block that the prompt follows, if any, for the admin commands

    @classmethod
    def _of(cls, fields: tuple[int, int, str, str]) -> Self:
        tokens, matched_tokens, reason, prefix_id = fields
        return cls(tokens, matched_tokens, StopReason(reason), prefix_id if prefix_id.strip("0") else None)
