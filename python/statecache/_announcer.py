"""Tells an engine's routers which pages the daemon holds, from a feed and on a thread of its own.

A router hears only what is published after it has subscribed, and nothing tells an engine when that was. So
the announcer withdraws and repeats everything: soon after it starts, and then less and less often.
"""

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ._client import Client
from ._errors import Error
from ._feed import Change, ChangeKind, Feed
from ._guard import Guard, log
from ._manifest import Manifest

_POLL_S = 0.1
_RETRY_S = 1.0
_FIRST_REPEAT_S, _REPEAT_GROWTH, _MAX_REPEAT_S = 15.0, 4, 3600.0
_REST_PER_WORK = 4  # it shares the GIL with the engine's scheduler
_MAX_PAGES = 1 << 21
_MAX_HASHES_IN_EVENT = 4096


class Block(NamedTuple):
    """One of the feed's blocks, as the engine's pages."""

    begin_token: int
    hashes: Sequence[Hashable]


@dataclass(frozen=True)
class Description:
    hashes: Sequence[Hashable]
    stored: Callable[[int, int], Any]  # the engine's event for the pages in a range of those


class Engine(Protocol):
    """Called on the announcer's thread."""

    def is_restoring(self) -> bool:
        """Whether it can publish, and would restore what the feed has."""

    def describe(self, change: Change, parent: Block | None) -> Description | None:
        """None for a block that isn't announced."""

    def removed(self, hashes: list[Any]) -> Any: ...
    def publish(self, events: list[Any]) -> None: ...


class Announcer:
    """A page is announced while every manifest has it. Any thread may call the methods."""

    def __init__(self, client: Client, manifests: Sequence[Manifest], engine: Engine) -> None:
        self._client = client
        self._manifests = manifests
        self._engine = engine
        self._guard = Guard()
        self._every_part = (1 << len(manifests)) - 1
        self._blocks: list[dict[str, Block]] = [{} for _ in manifests]
        self._parts: dict[Hashable, int] = {}  # by page, a bit for each manifest that has it
        self._is_repeat_due = threading.Event()
        self._is_closed = threading.Event()
        threading.Thread(target=self._run, name="statecache-events", daemon=True).start()

    def repeat(self) -> None:
        """After the engine has told its routers to forget everything."""
        self._is_repeat_due.set()

    def close(self) -> None:
        self._is_closed.set()

    def _run(self) -> None:
        interval = _FIRST_REPEAT_S
        while not self._is_closed.is_set():
            try:
                if not self._engine.is_restoring():
                    self._is_closed.wait(_POLL_S)
                    continue
                with self._client.watch(self._manifests) as feed:
                    if self._follow(feed, time.monotonic() + interval):
                        interval = min(interval * _REPEAT_GROWTH, _MAX_REPEAT_S)
                self._withdraw_all()
            except Error as error:
                self._guard.warn_once("nothing is announced while the daemon's feed can't be read: %s", error)
                self._withdraw_all()
                self._is_closed.wait(_RETRY_S)
            except Exception:
                if not self._is_closed.is_set():
                    log.exception("statecache: no more events are published")
                return

    def _follow(self, feed: Feed, until: float) -> bool:
        """Whether it went on until that time."""
        self._is_repeat_due.clear()
        while not self._is_repeat_due.is_set() and self._engine.is_restoring():
            began = time.thread_time()
            self._apply(feed.read())
            if feed.is_current and time.monotonic() > until:
                return True
            rest = (time.thread_time() - began) * _REST_PER_WORK
            if self._is_closed.wait(max(rest, _POLL_S if feed.is_current else _POLL_S / 10)):
                break
        return False

    def _apply(self, changes: list[Change]) -> None:
        events: list[Any] = []
        for change in changes:
            if change.kind == ChangeKind.RESET:  # it comes first
                self._withdraw_all()
                continue
            blocks, bit = self._blocks[change.part], 1 << change.part
            described = None
            if change.kind == ChangeKind.STORED:
                described = self._engine.describe(change, blocks.get(change.parent or ""))
            if (old := blocks.pop(change.id, None)) is not None:
                events += self._lose(bit, old.hashes, set(described.hashes if described else ()))
            if described is not None and self._has_room():
                blocks[change.id] = Block(change.begin_token, described.hashes)
                events += self._gain(bit, described)
        if events:
            self._engine.publish(events)

    def _has_room(self) -> bool:
        if len(self._parts) >= _MAX_PAGES:
            self._guard.warn_once("only %s of the stored pages are announced", _MAX_PAGES)
        return len(self._parts) < _MAX_PAGES

    def _gain(self, bit: int, described: Description) -> Iterable[Any]:
        def becomes_whole(page: Hashable) -> bool:
            before = self._parts.get(page, 0)
            self._parts[page] = before | bit
            return before != self._every_part == before | bit

        first = 0
        for is_new, run in itertools.groupby([*map(becomes_whole, described.hashes)]):
            end = first + len([*run])
            if is_new:
                yield described.stored(first, end)
            first = end

    def _lose(self, bit: int, hashes: Sequence[Hashable], kept: set[Hashable]) -> list[Any]:
        withdrawn = []
        for page in reversed(hashes):
            if page in kept or (before := self._parts.pop(page, None)) is None:
                continue
            if before == self._every_part:
                withdrawn.append(page)
            if before & ~bit:
                self._parts[page] = before & ~bit
        return [self._engine.removed(withdrawn)] if withdrawn else []

    def _withdraw_all(self) -> None:
        pages = (page for page, parts in reversed(self._parts.items()) if parts == self._every_part)
        while not self._is_closed.is_set() and (some := [*itertools.islice(pages, _MAX_HASHES_IN_EVENT)]):
            self._engine.publish([self._engine.removed(some)])
        self._parts.clear()
        for blocks in self._blocks:
            blocks.clear()
