"""Tells the daemon what became of each request, for the connector and for the tier.

vLLM tells neither when a step has ended, so this stands in front of two of the scheduler's methods.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import statecache

from .._engines import intercept
from .._guard import Guard
from .._outcome import reporting
from .._prefill_timer import PrefillTimer


@dataclass
class Tally:
    """What statecache has done for one request."""

    number: int = 0  # that its lookups gave the daemon
    first_loaded: int | None = None  # the token at which its loaded state begins
    load_seconds: float = 0.0


@dataclass(frozen=True)
class _Step:
    began: float
    started: list[tuple[Tally, Any]]  # the requests that it begins to compute, with vLLM's PrefillStats


class Outcomes:
    """For vLLM's scheduler thread. A request is reported when its first step ends, before its first token."""

    def __init__(
        self, scheduler: Any, client: statecache.Client, manifest: Callable[[], statecache.Manifest | None]
    ) -> None:
        """Without a scheduler there are no steps to follow, and without a manifest nothing is reported."""
        self._scheduler = scheduler
        self._client = client
        self._manifest = manifest
        self._guard = Guard()
        self._timer = PrefillTimer()
        self._tallies: weakref.WeakKeyDictionary[Any, Tally] = weakref.WeakKeyDictionary()
        self._steps: dict[int, _Step] = {}  # that run, by the id of vLLM's own
        if scheduler is not None:
            intercept(scheduler, "schedule", self._around_scheduling)
            intercept(scheduler, "update_from_output", self._around_update)

    def tally_of(self, request: Any) -> Tally:
        if (tally := self._tallies.get(request)) is None:
            tally = self._tallies[request] = Tally()
        return tally

    def _around_scheduling(self, schedule: Any, *arguments: Any, **keywords: Any) -> Any:
        step = schedule(*arguments, **keywords)
        if step.total_num_scheduled_tokens:
            with reporting(self._guard):
                self._note_start(step)
        return step

    def _around_update(self, update: Any, step: Any, *arguments: Any, **keywords: Any) -> Any:
        with reporting(self._guard):
            self._note_end(step)
        return update(step, *arguments, **keywords)

    def _note_start(self, step: Any) -> None:
        requests = (self._scheduler.requests[new.req_id] for new in step.scheduled_new_reqs)
        # One model runner takes a request for new again after a preemption.
        started = [
            (self.tally_of(request), request.prefill_stats)
            for request in requests
            if request.prefill_stats is not None and not request.num_preemptions
        ]
        self._steps[id(step)] = _Step(time.monotonic(), started)

    def _note_end(self, step: Any) -> None:
        if (own := self._steps.pop(id(step), None)) is None:
            return
        tokens = step.total_num_scheduled_tokens
        # Each request may be a reply, with its guesses. The time for media is mostly their encoder's.
        decoded = len(step.num_scheduled_tokens) + sum(map(len, step.scheduled_spec_decode_tokens.values()))
        self._timer.note_end(own.began, 0 if step.scheduled_encoder_inputs else tokens, decoded)
        if own.started and (manifest := self._manifest()) is not None:
            for tally, stats in own.started:
                self._client.report(manifest, self._outcome_of(tally, stats))

    def _outcome_of(self, tally: Tally, stats: Any) -> statecache.Outcome:
        """What the host pool or another connector gave counts as the engine's own."""
        cached = stats.num_cached_tokens
        own = cached if tally.first_loaded is None else max(tally.first_loaded, stats.num_local_cached_tokens)
        prefill_tokens, prefill_seconds = self._timer.take()
        return statecache.Outcome(
            request=tally.number,
            prompt_tokens=stats.num_prompt_tokens,
            engine_cached_tokens=min(own, cached),
            restored_tokens=max(cached - own, 0),
            restore_seconds=tally.load_seconds,
            prefill_tokens=prefill_tokens,
            prefill_seconds=prefill_seconds,
        )
