"""Copies one call's state, and has it put if the model is still the same."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import DynamicCache

import statecache

from ._batch import Row
from ._layout import Layout, are_finite
from ._store import Store


@dataclass
class _Open:
    capture: statecache.Capture
    tokens: int  # that the store has, or the capture has been given
    uncommitted: list[int] | None = None


class Saver:
    """For one thread. Rows are put in the order of their opening, so one may rely on an earlier one's put."""

    def __init__(
        self,
        store: Store,
        manifest: statecache.Manifest,
        layout: Layout,
        salt: str,
        time_to_live: float | None,
        is_unchanged: Callable[[], bool],
    ) -> None:
        """`is_unchanged` tells whether the model is still as it was bound. It reads all the weights."""
        self._store, self._manifest, self._layout = store, manifest, layout
        self._salt, self._time_to_live = salt, time_to_live
        self._is_unchanged = is_unchanged
        self._open: dict[Row, _Open] = {}
        self._has_stopped = False

    def saved_tokens(self, row: Row) -> int | None:
        """None for a row that isn't being stored."""
        return self._open[row].tokens if row in self._open else None

    def open(self, row: Row, stored_tokens: int, predictions: int) -> None:
        if self._has_stopped:
            return
        store, shape = self._store, statecache.CaptureRequestShape(1, len(row.prompt), predictions)
        options: dict[str, Any] = {"time_to_live": self._time_to_live, "timeout": store.timeout}
        capture = store.attempt(
            lambda: store.queue.open(self._manifest, shape, stored_tokens=stored_tokens, **options)
        )
        if capture:
            self._open[row] = _Open(capture, stored_tokens)

    def save(self, row: Row, cache: DynamicCache, cache_row: int, tokens: list[int]) -> None:
        """The cache must hold exactly those tokens. It takes a `commit` before that row's next save."""
        held = self._open.get(row)
        if held is None or len(tokens) <= held.tokens:
            return
        tensors = self._layout.extract(cache, cache_row, len(tokens), held.tokens)
        if not are_finite(tensors):
            self._store.warn_once("the model computed NaN or infinity, so that state isn't stored")
            self._close(row)
            return

        def copy() -> bool:
            held.capture.step(len(tokens), tensors)
            return True

        if self._store.attempt(copy):
            held.tokens, held.uncommitted = len(tokens), tokens
        else:
            self._close(row)

    def commit(self) -> None:
        """Puts what has been saved, unless a hook or another thread has changed the model meanwhile."""
        if any(held.uncommitted for held in self._open.values()) and not self._is_unchanged():
            self._store.warn_once("the model changed during a call, so that call's state isn't stored")
            self.close()
        for row, held in list(self._open.items()):
            if held.uncommitted:
                prompt, held.uncommitted = statecache.Prompt(held.uncommitted, salt=self._salt), None
                if self._store.attempt(functools.partial(held.capture.commit, prompt)) is None:
                    self._close(row)

    def close(self) -> None:
        self._has_stopped = True
        for row in list(self._open):
            self._close(row)

    def _close(self, row: Row) -> None:
        self._open.pop(row).capture.close()
