"""Hands SGLang what the daemon holds as its own KV events, which it joins over its ranks and publishes."""

import contextlib
import queue
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from sglang.srt import runtime_context as context
from sglang.srt.disaggregation import kv_events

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
    # A salt keeps a prompt from the namespace's other clients, who can read the notes.
    return {
        key: event for key, event in described.items() if not (event.cache_salt or event.request_cache_salt)
    }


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
        event = unpack(change.note, kv_events.BlockStored)
        if event is None or len(event.block_hashes) != 1:
            return None
        # With no owner, though SGLang suggests one: routers skip the events of an owner that they don't know.
        stored = msgspec.structs.replace(event, medium=_MEDIUM, ownership=None)
        return Description(event.block_hashes, lambda first, end: stored)

    def removed(self, hashes: list[int]) -> Any:
        return kv_events.BlockRemoved(block_hashes=hashes, medium=_MEDIUM)

    def publish(self, events: list[Any]) -> None:
        while not self._is_closed:
            with contextlib.suppress(queue.Full):
                return self._batches.put(events, timeout=_PATIENCE_S)
