"""Finds where a chat's next turn will part from this prompt.

Many templates open a reply with tokens, such as `<think>\\n`, that they leave out once that reply is history.
A checkpoint at the prompt's end is then of no use, and one just before those tokens is.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from ._plan import common_tokens

_MAX_OPENING_TOKENS = 8
_CONTEXT_TOKENS = 32  # that match before an opening, to tell a chat's next turn from another prompt
_REMEMBERED_PROMPTS = 64
_REMEMBERED_OPENINGS = 16
_MIN_GUESS_TOKENS = 256  # fewer aren't worth a checkpoint that may go unused
_CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Good morning"},
    {"role": "user", "content": "Goodbye"},
]


class TurnEnd(NamedTuple):
    tokens_from_end: int = 0
    is_guess: bool = False  # so the prompt's end gets a checkpoint too


def _openings_of(tokenizer: Any) -> Iterator[list[int]]:
    for options in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        first, second = (
            tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False, **options)
            for turns in (_CHAT[:1], _CHAT)
        )
        yield first[common_tokens(first, second) :]


class Turns:
    """Threads may share it: a race loses a lesson and nothing else."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._has_read_template = False
        self._knows_template = False
        self._openings: collections.deque[list[int]] = collections.deque(maxlen=_REMEMBERED_OPENINGS)
        # The length and the last tokens of each.
        self._prompts: collections.deque[tuple[int, list[int]]] = collections.deque(
            maxlen=_REMEMBERED_PROMPTS
        )

    def read_template(self, model: Any) -> None:
        """That of the caller's tokenizer, or else of the one that is on disk beside the model."""
        if self._has_read_template:
            return
        self._has_read_template = True
        with contextlib.suppress(Exception):  # a model needn't have either, and the prompts then teach it
            tokenizer = self._tokenizer
            if tokenizer is None and model.name_or_path:
                tokenizer = AutoTokenizer.from_pretrained(
                    model.name_or_path,
                    revision=getattr(model.config, "_commit_hash", None),
                    local_files_only=True,
                    trust_remote_code=False,
                )
            for opening in list(_openings_of(tokenizer)):
                self._learn(opening)

    def _learn(self, opening: list[int]) -> None:
        self._knows_template = True
        if 0 < len(opening) <= _MAX_OPENING_TOKENS and opening not in self._openings.copy():
            self._openings.append(opening)

    def _learn_from(self, prompt: Sequence[int]) -> None:
        for length, tail in self._prompts.copy():
            if len(tail) <= length < len(prompt):
                kept = common_tokens(tail, prompt[length - len(tail) : length])
                dropped = tail[kept:]
                if kept >= _CONTEXT_TOKENS and prompt[len(prompt) - len(dropped) :] == dropped:
                    self._learn(dropped)
        if len(prompt) >= _CONTEXT_TOKENS + _MAX_OPENING_TOKENS:
            self._prompts.append((len(prompt), list(prompt[-_CONTEXT_TOKENS - _MAX_OPENING_TOKENS :])))

    def end_of(self, prompt: list[int], stored_tokens: int) -> TurnEnd:
        """Also learns from the prompt, if it is the next turn of a recent one."""
        self._learn_from(prompt)
        if ends := [len(opening) for opening in self._openings.copy() if prompt[-len(opening) :] == opening]:
            return TurnEnd(max(ends))
        if self._knows_template or len(prompt) - stored_tokens < _MIN_GUESS_TOKENS:
            return TurnEnd()
        return TurnEnd(_MAX_OPENING_TOKENS, is_guess=True)
