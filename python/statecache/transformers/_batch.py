"""A call's prompts, and the forward passes over parts of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from ._bypass import MEDIA_TYPE_INPUTS, Bypass, left_padding
from ._probe import Traits, forward
from ._rope import Rope


@dataclass(eq=False)
class Row:
    index: int
    padding: int
    prompt: list[int]
    twin: "Row | None" = None  # an earlier row with the same prompt, as beams have


def _row_of(tensor: torch.Tensor, index: int) -> torch.Tensor:
    """Positions may have an axis before the batch's, or one row for all."""
    return tensor.narrow(-2, min(index, tensor.shape[-2] - 1), 1)


class Batch:
    """Immutable. Making one raises Bypass if splitting its prefill would change the result."""

    def __init__(
        self,
        model: Any,
        traits: Traits,
        input_ids: torch.Tensor,
        inputs: Mapping[str, Any],
        rope: Rope,
        *,
        chunk_tokens: int | None = None,
        later_columns: int = 0,
        longest_tokens: int | None = None,
    ) -> None:
        """The caller will feed `later_columns` more, in what would have been the same forward pass.
        `longest_tokens` is then the length of the longest row at the end of that pass."""
        self._model, self._input_ids, self._inputs = model, input_ids, inputs
        self._chunk_tokens = chunk_tokens
        self._resumes_stepwise = traits.resumes_stepwise
        self.columns = input_ids.shape[1]
        paddings = left_padding(input_ids, inputs.get("attention_mask"))
        self.rows: list[Row] = []
        firsts: dict[tuple[int, ...], Row] = {}
        for index, (tokens, padding) in enumerate(zip(input_ids.tolist(), paddings, strict=True)):
            row = Row(index, padding, tokens[padding:])
            if (first := firsts.setdefault(tuple(row.prompt), row)) is not row:
                row.twin = first
            self.rows.append(row)
        self.distinct = list(firsts.values())
        self.regime = rope.regime_of(longest_tokens or self.columns - min(paddings))

        if any(paddings) and self.columns + later_columns > traits.max_padded_columns:
            width = f" past {traits.max_padded_columns} columns" if traits.max_padded_columns else ""
            raise Bypass(f"the batch is padded, and padding changes the model's state{width}")
        if any(paddings) and traits.layout.has_state and chunk_tokens == 1:
            raise Bypass("padding reaches the model's fixed state when prefill_chunk_size is 1")
        if traits.resumes_stepwise and chunk_tokens:
            raise Bypass("the model loses its state between the chunks of prefill_chunk_size")
        shortest_pass = 1 if traits.resumes_stepwise else min(self.columns, chunk_tokens or self.columns)
        if max(shortest_pass - max(paddings), 1) < self.regime.min_tokens:
            raise Bypass(
                f"the model's rope scaling changes at {self.regime.min_tokens} tokens, and some of the "
                "call's rows, chunks or logits come before that and some after"
            )

    def feed(self, cache: DynamicCache, begin: int, end: int, row: Row | None = None) -> Any:
        """Computes tokens [begin, end) of one row without its padding, or else those columns of them all."""
        step = 1 if begin and self._resumes_stepwise else self._chunk_tokens or end
        offset = row.padding if row else 0
        for start in range(begin, end, step):
            stop = min(start + step, end)
            inputs = {name: self._inputs.get(name) for name in ("position_ids", *MEDIA_TYPE_INPUTS)}
            inputs = {
                name: (_row_of(tensor, row.index) if row else tensor)[..., offset + start : offset + stop]
                for name, tensor in (inputs | {"input_ids": self._input_ids}).items()
                if tensor is not None
            }
            if row is None and (mask := self._inputs.get("attention_mask")) is not None:
                inputs["attention_mask"] = mask[:, :stop]
            outputs = forward(
                self._model, inputs.pop("input_ids"), cache, is_first_iteration=start == 0, **inputs
            )
        return outputs
