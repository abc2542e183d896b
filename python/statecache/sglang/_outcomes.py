"""Tells the daemon what became of each request, in SGLang's own counts.

SGLang tells a back end about no step, so this stands in front of two of the scheduler's methods.
"""

import threading
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.utils import is_health_check_generate_req

import statecache

from .._engines import intercept
from .._guard import Guard
from .._outcome import reporting
from .._prefill_timer import PrefillTimer


class Outcomes:
    """For the scheduler's thread of one rank. A request is reported when its first step starts."""

    def __init__(self, scheduler: Any, report: Callable[[statecache.Outcome], None]) -> None:
        self._report = report
        self._guard = Guard()
        self._timer = PrefillTimer()
        self._lock = threading.Lock()
        self._read_seconds = 0.0
        intercept(scheduler, "_on_step_launch", self._around_launch)
        intercept(scheduler, "_on_step_processed", self._around_result)

    def note_read(self, seconds: float) -> None:
        """For any thread. A read doesn't name its request, so the next outcome carries its time."""
        with self._lock:
            self._read_seconds += seconds

    def _around_launch(self, launch: Any, batch: Any) -> Any:
        with reporting(self._guard):
            self._note_start(batch)
        return launch(batch)

    def _around_result(self, process: Any, batch: Any, result: Any) -> Any:
        with reporting(self._guard):
            self._note_end(batch)
        return process(batch, result)

    def _note_start(self, batch: Any) -> None:
        for request in batch.reqs if batch.forward_mode.is_extend_without_speculative() else ():
            if hasattr(request, "statecache_is_reported") or is_health_check_generate_req(request):
                continue
            request.statecache_is_reported = True
            with self._lock:
                read_seconds, self._read_seconds = self._read_seconds, 0.0
            prefill_tokens, prefill_seconds = self._timer.take()
            outcome = statecache.Outcome(
                prompt_tokens=len(request.origin_input_ids),
                engine_cached_tokens=max(request.cached_tokens - request.cached_tokens_storage, 0),
                restored_tokens=request.cached_tokens_storage,
                restore_seconds=read_seconds,
                prefill_tokens=prefill_tokens,
                prefill_seconds=prefill_seconds,
            )
            self._report(outcome)

    def _note_end(self, batch: Any) -> None:
        # The time for media is mostly their encoder's.
        is_timed = batch.forward_mode.is_extend_without_speculative() and not any(
            request.multimodal_inputs for request in batch.reqs
        )
        self._timer.note_end(
            batch.launch_ts, batch.extend_num_tokens if is_timed else 0, len(batch.decoding_reqs or ())
        )
