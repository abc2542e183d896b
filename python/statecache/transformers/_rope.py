"""Rope whose frequencies change with the sequence's length, and the lengths within which they don't."""

import contextlib
import math
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ._bypass import Bypass
from ._callables import package_of

# As remote code may name it in a config. "su" is an older name of longrope.
_SCALING_BY_LENGTH = re.compile(r"longrope|dynamic|\bsu\b")


@dataclass(frozen=True)
class Regime:
    """Forward passes have the same frequencies if their longest rows all end within these lengths."""

    name: str | None  # None for a model that has only one
    min_tokens: int = 1
    max_tokens: float = math.inf


def _follows_length(rope_type: object) -> bool:
    return isinstance(rope_type, str) and ("dynamic" in rope_type or rope_type == "longrope")


@dataclass(frozen=True)
class _Table:
    """One set of frequencies, which transformers rewrites in a forward pass."""

    path: str
    module: Any
    layer_type: str | None
    is_longrope: bool

    @property
    def prefix(self) -> str:
        return f"{self.layer_type}_" if self.layer_type else ""

    @property
    def short_tokens(self) -> int:
        """The longest sequence that gets the original frequencies."""
        if not self.is_longrope:
            # At the limit itself, dynamic rope keeps whatever the previous call had.
            return int(self.module.original_max_seq_len) - 1
        parameters = self.module.config.rope_parameters
        return int(parameters.get(self.layer_type, parameters)["original_max_position_embeddings"])

    @property
    def is_left_over(self) -> bool:
        """Whether a short sequence's forward pass will replace the frequencies by the original ones."""
        grown = getattr(self.module, f"{self.prefix}max_seq_len_cached", 0)
        return self.is_longrope or bool(grown > self.module.original_max_seq_len)


def _tables(model: Any) -> Iterator[_Table]:
    for path, module in model.named_modules():
        types = vars(module).get("rope_type")
        for layer_type, rope_type in types.items() if isinstance(types, dict) else [(None, types)]:
            if _follows_length(rope_type) and package_of(type(module)) == "transformers":
                yield _Table(path, module, layer_type, rope_type == "longrope")


def steady_buffers(model: Any) -> dict[str, torch.Tensor]:
    """The model's buffers, with the frequencies that a short sequence gets in place of the last call's."""
    buffers = dict(model.named_buffers())
    for table in _tables(model):
        name = f"{table.path}.{table.prefix}"
        original = getattr(table.module, f"{table.prefix}original_inv_freq")
        buffers[f"{name}original_inv_freq"] = original  # after a reset, torch lists only one of the two
        if table.is_left_over:
            buffers[f"{name}inv_freq"] = original
    return buffers


class Rope:
    """A model's regimes. Threads may share it."""

    def __init__(self, model: Any) -> None:
        text = model.config.get_text_config(decoder=True)
        named = _SCALING_BY_LENGTH.search(str(getattr(text, "rope_parameters", None)))
        if named and package_of(type(model)) != "transformers":
            raise Bypass(f"the model has code of its own for {named[0]} rope scaling")
        tables = list(_tables(model))
        limits = [table.short_tokens for table in tables]
        self.regimes = [Regime("short", max_tokens=min(limits))] if tables else [Regime(None)]
        if tables and all(table.is_longrope for table in tables):
            self.regimes.append(Regime("long", min_tokens=max(limits) + 1))
        self.follows_length = bool(tables)
        self._lock = threading.Lock()
        self._begun: dict[Regime | None, int] = {}  # forward passes
        self._ended: dict[Regime | None, int] = {}

    def _find(self, tokens: int) -> Regime | None:
        return next((each for each in self.regimes if each.min_tokens <= tokens <= each.max_tokens), None)

    def regime_of(self, tokens: int) -> Regime:
        if regime := self._find(tokens):
            return regime
        limit = self.regimes[0].max_tokens
        raise Bypass(f"past {limit} tokens, the model's rope scaling depends on the prompt's length")

    @contextlib.contextmanager
    def forward_pass(self, tokens: int) -> Iterator[None]:
        """Threads share the model's one table, so a pass in another regime can spoil a call's state."""
        regime = self._find(tokens)
        with self._lock:
            self._begun[regime] = self._begun.get(regime, 0) + 1
        try:
            yield
        finally:
            with self._lock:
                self._ended[regime] = self._ended.get(regime, 0) + 1

    def passes_outside(self, regime: Regime, *, ended: bool) -> int:
        """No such pass overlapped a call if as many had ended at its start as have begun by its end."""
        with self._lock:
            counts = self._ended if ended else self._begun
            return sum(count for other, count in counts.items() if other != regime)
