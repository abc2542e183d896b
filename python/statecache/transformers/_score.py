"""The log-probabilities of continuations, by forward calls that the cache can serve."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch


def token_ids(name: str, value: Any) -> list[int]:
    tokens = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(tokens, list | tuple) or not all(isinstance(token, int) for token in tokens):
        raise TypeError(f"{name} must be a flat list of token ids, as tokenizer(text).input_ids gives")
    if not tokens:
        raise ValueError(f"{name} has no tokens")
    return list(tokens)


def batches_of(choices: Sequence[list[int]], batch_size: int, *, may_pad: bool) -> Iterator[list[int]]:
    """The places of the continuations that run together."""
    if batch_size < 1:
        raise ValueError(f"batch_size is {batch_size}, expected at least 1")
    groups: dict[int, list[int]] = {}
    for place, choice in enumerate(choices):
        groups.setdefault(0 if may_pad else len(choice), []).append(place)
    for places in groups.values():
        for first in range(0, len(places), batch_size):
            yield places[first : first + batch_size]


def score_batch(model: Any, context: list[int], choices: Sequence[list[int]]) -> list[float]:
    width = max(map(len, choices))
    # No token attends to the padding after it, so that needs no mask.
    fed = [context + (choice + choice[-1:] * width)[: width - 1] for choice in choices]
    options = {"logits_to_keep": width} if model._supports_logits_to_keep() else {}
    with torch.no_grad():
        ids = torch.tensor(fed, device=model.device)
        logits = model(input_ids=ids, use_cache=False, return_dict=True, **options).logits[:, -width:]
    return [
        float(row[: len(choice)].float().log_softmax(-1)[range(len(choice)), choice].sum())
        for row, choice in zip(logits, choices, strict=True)
    ]
