"""Hands SGLang what the daemon holds as its own KV events, which it joins over its ranks and publishes."""

import contextlib
import queue
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from sglang.srt import runtime_context as context
from sglang.srt.disaggregation import kv_events
from sglang.srt.mem_cache.utils import hash_str_to_int64

import statecache

from .._announcer import Announcer, Block, Description
from .._notes import unpack

_MEDIUM = kv_events.StorageMedium.DISK
_MAX_WAITING_BATCHES = 4
_PATIENCE_S = 0.5


def format_of_events() -> str:
    """The two formats hash an adapter's pages differently."""
    return (
        "dynamo" if kv_events.uses_dynamo_format(context.get_observability().kv_events_config) else "sglang"
    )


def notes_of(extra_info: Any) -> Mapping[str, Any]:
    """By SGLang's key, the events of those pages of a write that may be announced."""
    described = ((extra_info and extra_info.extra_info) or {}).get("kv_event_metadata") or {}
    return {key: event for key, event in described.items() if _is_public(key, event)}


def _is_public(key: str, event: Any) -> bool:
    """A salt or an `extra_key` keeps a prompt from the namespace's other clients, who can read the notes."""
    has_plain_key = event.block_hashes == [hash_str_to_int64(key)]
    return not (event.cache_salt or event.request_cache_salt) and (has_plain_key or bool(event.lora_name))


class _Note(msgspec.Struct):
    """Those fields of a BlockStored that a public page has."""

    block_hashes: tuple[int]
    parent_block_hash: int | None
    token_ids: list[int | tuple[int, int]]
    block_size: int
    lora_name: str | None = None


class Events:
    """`take` and `has_any` are for the scheduler's thread, and the rest for the announcer's."""

    def __init__(
        self, client: statecache.Client, manifest: statecache.Manifest, is_restoring: Callable[[], bool]
    ) -> None:
        self._is_restoring = is_restoring
        self._is_closed = False
        self._batches: queue.Queue[list[Any]] = queue.Queue(_MAX_WAITING_BATCHES)
        self._announcer = Announcer(client, [manifest], self)

    def has_any(self) -> bool:
        return not self._batches.empty()

    def take(self) -> list[Any]:
        """One batch at a time, since SGLang drops a removal and a store of one page that come together."""
        return self._batches.get_nowait() if self.has_any() else []

    def repeat(self) -> None:
        self._announcer.repeat()

    def close(self) -> None:
        self._is_closed = True
        self._announcer.close()

    def is_restoring(self) -> bool:
        return self._is_restoring()

    def describe(self, change: statecache.Change, parent: Block | None) -> Description | None:
        note: _Note | None = unpack(change.note, _Note)
        # SGLang's scheduler would raise an exception for pages whose parents form a ring.
        if note is None or note.parent_block_hash not in (None, *(parent.hashes if parent else ())):
            return None
        # With no owner, though SGLang suggests one: routers skip the events of an owner that they don't know.
        fields = msgspec.structs.asdict(note) | {"block_hashes": [*note.block_hashes]}
        stored = kv_events.BlockStored(**fields, lora_id=None, medium=_MEDIUM)
        return Description(note.block_hashes, lambda first, end: stored)

    def removed(self, hashes: list[int]) -> Any:
        return kv_events.BlockRemoved(block_hashes=hashes, medium=_MEDIUM)

    def publish(self, events: list[Any]) -> None:
        while not self._is_closed:
            with contextlib.suppress(queue.Full):
                return self._batches.put(events, timeout=_PATIENCE_S)
