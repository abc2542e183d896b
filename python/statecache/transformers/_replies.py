"""Follows `generate` after its prefill, and stores the prompts and the replies."""

from typing import Any

import torch
from transformers import DynamicCache

from ._batch import Row
from ._request import Request


class Replies:
    """For one thread."""

    def __init__(
        self, request: Request, cache: DynamicCache | None, input_ids: torch.Tensor, config: Any
    ) -> None:
        self._request, self._batch = request, request.batch
        self._cache = cache  # None once nothing more is to be stored
        self._fed = input_ids  # the tokens whose state the cache holds
        self._has_beams = config.num_beams > 1
        self._end_tokens = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
        self._max_columns = self._batch.regime.max_tokens + min(row.padding for row in self._batch.rows)
        self._saved_prompts: dict[Row, int | None] = {}
        self._ended: set[Row] = set()

    def before_step(self, input_ids: torch.Tensor, cache: DynamicCache | None) -> None:
        """The last column is about to be fed. Copying has waited, so as not to delay the first token."""
        if self._cache is None or cache is not self._cache:
            return
        if input_ids.shape[1] == self._batch.columns + 1:
            self._save_prompts(cache)
        if self._has_beams:
            self._cache = None  # the winning beam's state is gone by the time that it is known
        elif input_ids.shape[1] > self._max_columns:
            self.finish()  # this step changes rope's frequencies
        else:
            self._fed = input_ids
            if len(self._batch.rows) > 1:
                for row, token in zip(self._batch.rows, input_ids[:, -1].tolist(), strict=True):
                    if token in self._end_tokens:
                        self._save_reply(row, cache, input_ids.shape[1] - 1)

    def finish(self) -> None:
        cache, self._cache = self._cache, None
        if cache is None:
            return
        if self._fed.shape[1] == self._batch.columns:
            self._save_prompts(cache)
            return
        # On some devices transformers runs a step too many, and takes it back.
        columns = int(cache.get_seq_length(self._request.traits.layout.slots[0].layer))
        for row in self._batch.rows:
            self._save_reply(row, cache, min(columns, self._fed.shape[1]))
        self._request.saver.commit()

    def _save_prompts(self, cache: DynamicCache) -> None:
        # Beams have been reordered by now, though only among those of one prompt.
        self._request.save_prompts(cache)
        self._saved_prompts = {row: self._request.saver.saved_tokens(row) for row in self._batch.distinct}

    def _save_reply(self, row: Row, cache: DynamicCache, columns: int) -> None:
        if row in self._ended:
            return
        self._ended.add(row)
        if row.padding and columns > self._request.traits.max_padded_columns:
            return
        if row.twin and (stored_tokens := self._saved_prompts[row.twin]) is not None:
            self._request.open_capture(row, stored_tokens)
        self._request.saver.save(row, cache, row.index, self._fed[row.index, row.padding : columns].tolist())
