"""Batches and evaluations on one prefix in transformers. docs/performance.md describes the method."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from misses_and_hits import QUESTION_TOKENS, Prompts

ROWS = 8
CHOICE_TOKENS = 8
ROUNDS = 3  # of ours; the unwrapped side takes long enough to need only one


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _ratio(title: str, bare_s: float, times: list[float]) -> float:
    spread = f"{min(times):.3f} to {max(times):.3f}"
    print(f"{title}: {bare_s:.3f} s unwrapped, {statistics.median(times):.3f} s ours ({spread})", flush=True)
    return bare_s / statistics.median(times)


def _expect_restored(cached: Any, tokens: int) -> None:
    if cached.statecache.last.restored_tokens != (tokens,) * ROWS or not cached.statecache.drain():
        raise RuntimeError(f"expected {tokens} restored tokens in each row: {cached.statecache.last}")


def batch_cold(bare: Any, cached: Any, prompts: Prompts, prefix: int) -> float:
    def first_tokens(model: Any) -> None:
        shots = prompts.new(prefix)
        ids = torch.tensor([shots + prompts.new(QUESTION_TOKENS) for _ in range(ROWS)])
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=1)

    times = []
    for _ in range(ROUNDS):
        times.append(_seconds(first_tokens, cached))
        _expect_restored(cached, 0)
    return _ratio(f"A cold batch of {ROWS} on {prefix} tokens", _seconds(first_tokens, bare), times)


def score_hit(bare: Any, cached: Any, prompts: Prompts, prefix: int) -> float:
    context = prompts.new(prefix)

    def choices() -> list[list[int]]:
        return [prompts.new(CHOICE_TOKENS) for _ in range(ROWS)]

    def plain_forward() -> None:
        ids = torch.tensor([context + choice[:-1] for choice in choices()])
        with torch.no_grad():
            bare(ids, logits_to_keep=CHOICE_TOKENS, use_cache=False).logits.log_softmax(-1)

    cached.statecache.score(context, choices())
    _expect_restored(cached, 0)
    times = []
    for _ in range(ROUNDS):
        times.append(_seconds(cached.statecache.score, context, choices()))
        _expect_restored(cached, prefix - 1)
    return _ratio(f"Scoring {ROWS} choices after {prefix} stored tokens", _seconds(plain_forward), times)


def compare(bare: Any, cached: Any, prompts: Prompts, only: str | None, prefix: int) -> dict[str, float]:
    works = [work for work in (batch_cold, score_hit) if only in (None, work.__name__)]
    return {work.__name__: work(bare, cached, prompts, prefix) for work in works}
