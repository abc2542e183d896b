"""Refuses buffers whose elements share memory, since a read would then give wrong values."""

import itertools
import math
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Memory, bad_tensor

# numpy gives up on a pair after trying this many solutions. Its type hints admit only 0 and -1.
_MAX_WORK: Any = 100_000


class Target(NamedTuple):
    name: str
    memory: Memory
    pages: frozenset[int] | None  # the indexes of its first axis that are written; None for all


_Span = tuple[int, int, Target]  # the addresses that it lies between


def refuse_overlap(targets: Iterable[Target]) -> None:
    spans = sorted(
        ((*_span(target), target) for target in _by_pool(targets) if 0 not in target.memory.shape),
        key=lambda span: span[0],
    )
    group: list[_Span] = []
    group_end = 0
    for span in spans:
        if span[0] >= group_end:
            _refuse_within(group)
            group = []
        group.append(span)
        group_end = max(group_end, span[1])
    _refuse_within(group)


def _refuse_within(spans: list[_Span]) -> None:
    if len(spans) < 2 or _take_turns(spans):
        return
    reaching: list[tuple[int, Target]] = []
    for begin, end, target in spans:
        reaching = [(other_end, other) for other_end, other in reaching if other_end > begin]
        for _, other in reaching:
            if _share_memory(target, other):
                raise bad_tensor(target.name, f"its buffer overlaps that of {other.name!r}")
        reaching.append((end, target))


def _take_turns(spans: list[_Span]) -> bool:
    """Whether each keeps to its own part of a common period, as slices of an array's inner axis do.

    That proves them apart without comparing each pair.
    """
    period = 0
    runs = []
    for begin, _, target in spans:
        run = size = target.memory.element_bytes
        for step, extent in sorted(zip(map(abs, target.memory.strides), target.memory.shape, strict=True)):
            if step * size == run:
                run *= extent
            elif extent > 1:
                period = math.gcd(period, step * size)
        runs.append((begin, run))
    if period == 0:
        return False
    parts = sorted((begin % period, run) for begin, run in runs)
    parts.append((parts[0][0] + period, 0))
    return all(begin + run <= following for (begin, run), (following, _) in itertools.pairwise(parts))


def _by_pool(targets: Iterable[Target]) -> Iterator[Target]:
    """Joins the pages of each pool, since comparing many views of one pair by pair would be slow."""
    pools: dict[tuple[object, ...], tuple[Memory, dict[int, str]]] = {}
    for target in targets:
        if not target.pages or 0 in target.memory.shape:
            if target.pages is None:
                yield target
            continue
        _, names = pools.setdefault(target.memory[1:], (target.memory, {}))
        for page in names.keys() & target.pages:
            raise bad_tensor(target.name, f"its buffer overlaps that of {names[page]!r}")
        names.update(dict.fromkeys(target.pages, target.name))
    for memory, names in pools.values():
        yield Target(next(iter(names.values())), memory, frozenset(names))


def _span(target: Target) -> tuple[int, int]:
    """The addresses that it lies between. Each axis must step over all that the finer ones reach."""
    memory = target.memory
    below = reach = 0
    for step, stride, extent in sorted(
        zip(map(abs, memory.strides), memory.strides, memory.shape, strict=True)
    ):
        if extent > 1 and step <= reach:
            layout = f"shape {memory.shape} and strides {memory.strides}"
            raise bad_tensor(target.name, f"it has the {layout}, expected elements that don't overlap")
        reach += step * (extent - 1)
        below += min(stride, 0) * (extent - 1)
    begin = memory.address + below * memory.element_bytes
    return begin, begin + (reach + 1) * memory.element_bytes


def _share_memory(left: Target, right: Target) -> bool:
    try:
        return np.shares_memory(_as_numpy(left.memory), _as_numpy(right.memory), max_work=_MAX_WORK)
    except np.exceptions.TooHardError:
        return True


def _as_numpy(memory: Memory) -> np.ndarray[Any, Any]:
    interface = {
        "version": 3,
        "data": (memory.address, True),
        "typestr": f"|V{memory.element_bytes}",
        "shape": memory.shape,
        "strides": tuple(stride * memory.element_bytes for stride in memory.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
