"""The method that the engines' benchmarks share. docs/performance.md describes it."""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

PREFIX_TOKENS = 2048
QUESTION_TOKENS = 64
SHORT_QUESTION_TOKENS = 16  # engines have other kernels for small batches
ROUNDS = 5
MISSES = 50
MISS_TOKENS = 512
REPLY_TOKENS = 4


class Engine(Protocol):
    def ask(self, prompt: list[int], reply_tokens: int) -> tuple[float, int]:
        """Gives the seconds to the first token, and the number of tokens that were reused."""

    def settle(self) -> None:
        """Waits until everything is stored, and fails if a put was lost."""


class Prompts:
    """Random tokens. Each prompt has a first token of its own, so none shares a prefix with another."""

    def __init__(self, first_token: int = 100) -> None:
        self._random = random.Random(1)
        self._first = itertools.count(first_token)

    def new(self, tokens: int) -> list[int]:
        return [next(self._first), *(self._random.randrange(1000, 40000) for _ in range(tokens - 1))]


def _first_token_s(engine: Engine, prompt: list[int], reused_tokens: int) -> float:
    seconds, reused = engine.ask(prompt, REPLY_TOKENS)
    if reused != reused_tokens:
        raise RuntimeError(f"{reused} tokens were reused, expected {reused_tokens}")
    engine.settle()
    return seconds


def _row(label: str, times: Sequence[float]) -> None:
    spread = f"{min(times):.3f} to {max(times):.3f}"
    print(f"  {label:<26}{statistics.median(times):>7.3f}{spread:>19}", flush=True)


def first_tokens(title: str, bare: Engine, cached: Engine, prompts: Prompts, prefix: int) -> dict[str, float]:
    times: dict[str, list[float]] = {"uncached": [], "miss": [], "hit": [], "hit, short question": []}
    for number in range(ROUNDS):
        document = prompts.new(prefix)
        prompt = document + prompts.new(QUESTION_TOKENS)
        sides = [("uncached", bare), ("miss", cached)]
        for label, engine in sides[:: 1 if number % 2 else -1]:
            times[label].append(_first_token_s(engine, prompt, 0))
        for label, tokens in (("hit", QUESTION_TOKENS), ("hit, short question", SHORT_QUESTION_TOKENS)):
            # Displaces whatever the engine itself remembers, so that the hit comes from the store.
            _first_token_s(cached, prompts.new(SHORT_QUESTION_TOKENS), 0)
            times[label].append(_first_token_s(cached, document + prompts.new(tokens), prefix))
    print(f"{f'{title}, first token':<28}{'s':>7}{'spread':>19}   (a prefix of {prefix} tokens)")
    for label, seconds in times.items():
        _row(label, seconds)
    uncached, miss, hit, short = (statistics.median(seconds) for seconds in times.values())
    return {"ttft_hit": uncached / hit, "ttft_short_hit": uncached / short, "ttft_miss": uncached / miss}


def throughput(title: str, bare: Engine, cached: Engine, prompts: Prompts) -> dict[str, float]:
    def run_s(engine: Engine, batch: Sequence[list[int]]) -> float:
        started = time.perf_counter()
        for prompt in batch:
            if engine.ask(prompt, REPLY_TOKENS)[1] != 0:
                raise RuntimeError("a new prompt didn't miss")
        engine.settle()
        return time.perf_counter() - started

    misses = [prompts.new(MISS_TOKENS) for _ in range(MISSES)]
    # The uncached half on each side cancels a drift in the machine's speed.
    bare_s = run_s(bare, misses[: MISSES // 2])
    cached_s = run_s(cached, misses)
    bare_s += run_s(bare, misses[MISSES // 2 :])
    print(f"{title}, {MISSES} misses of {MISS_TOKENS} tokens in a row")
    print(f"  {MISSES / bare_s:.3f} requests a second uncached, {MISSES / cached_s:.3f} cached", flush=True)
    return {"miss_throughput": bare_s / cached_s}


def compare(title: str, bare: Engine, cached: Engine, only: str | None, prefix: int) -> dict[str, float]:
    prompts = Prompts()
    for engine in (bare, cached):
        _first_token_s(engine, prompts.new(MISS_TOKENS), 0)  # warms up
    ratios: dict[str, float] = {}
    if only in (None, "ttft_hit", "ttft_short_hit", "ttft_miss"):
        ratios |= first_tokens(title, bare, cached, prompts, prefix)
    if only in (None, "miss_throughput"):
        ratios |= throughput(title, bare, cached, prompts)
    return {name: ratio for name, ratio in ratios.items() if only in (None, name)}


def main(measure: Callable[[str | None], dict[str, float]], name_prefix: str = "") -> None:
    """Takes the flags of statecache-bench."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only")
    arguments = parser.parse_args()
    only = arguments.only and arguments.only.removeprefix(name_prefix)
    measured = measure(only).items()
    ratios = {name_prefix + name: round(ratio, 3) for name, ratio in measured if only in (None, name)}
    for name, ratio in ratios.items():
        print(f"  {ratio:.2f} {name}")
    if arguments.json:
        print(json.dumps({"ratios": ratios}))
