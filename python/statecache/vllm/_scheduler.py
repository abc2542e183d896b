"""The connector in the scheduler's process: it decides what is loaded and saved."""

import array
import functools
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.request import RequestStatus

from .._engines import caller_of_class, intercept
from .._kv_hints import Hints, Wish
from .._outcome import new_request_number
from ._events import PromptEvents
from ._groups import Group, alignment_of, has_short_windows
from ._holds import Holds
from ._lookups import Lookup, Lookups
from ._messages import Load, Orders, Pages, Prefix, Report
from ._metrics import Counts, Stats
from ._options import EngineOptions
from ._outcomes import Outcomes, Tally
from ._releases import skips_loading
from ._saves import Saves
from ._unsaved import Due, Tables, Unsaved
from ._watch import Inputs, Watch
from ._worker import await_loads, drain_saves, report_manifests

_MAX_FAILED_LOADS = 3
# Each lookup holds a lease, so a long queue isn't looked up all at once.
_MAX_EARLY_LOOKUPS = 256
_MAX_AWAITED_IN_STEP = 64
_MAX_DEFERRED_STEPS = 8
# Pages of requests that have ended come free within the steps that are in flight.
_MAX_STUCK_STEPS = 8


@dataclass
class _Progress:
    request: Any
    inputs: Inputs
    tally: Tally
    token_ids: "array.array[int]" = field(default_factory=lambda: array.array("I"))
    preemptions: int = 0
    failed_loads: int = 0
    wish: Wish | None = None
    # The rest starts again when the request is preempted.
    lookup: Lookup | None = None
    has_loaded: bool = False
    supplied: int = 0  # by vLLM's own cache and our load
    has_hit: bool = False
    unsaved: Unsaved | None = None  # from its first step


class Scheduler:
    """For vLLM's scheduler thread."""

    def __init__(
        self, config: Any, groups: list[Group], options: EngineOptions, cache_manager: Any, *, is_alone: bool
    ) -> None:
        """`is_alone` is false if another connector can fill pages too."""
        pool = cache_manager.block_pool
        self._config = config
        self._groups = groups
        self._align = alignment_of(groups)
        self._has_short_windows = has_short_windows(groups)
        self._lookahead: int = config.num_prefill_lookahead_tokens
        self._ranks: int = config.parallel_config.world_size
        self._loads_wanted = config.kv_transfer_config.is_kv_consumer
        self._saves_wanted = config.kv_transfer_config.is_kv_producer
        self._shares_cores = config.device_config.device_type == "cpu"
        self._is_alone = is_alone
        self._watch = Watch(config)
        self._epoch: str | None = ""
        client = options.client()
        self._hints = Hints(client)
        self._lookups = Lookups(client, options, self._align, self._ranks)
        self._counts: Counts = defaultdict(float)
        self._reported_up: bool | None = None
        self._holds = Holds(pool)
        max_idle_pages = int(pool.num_gpu_blocks * options.max_save_share)
        self._saves = Saves(self._holds, max_idle_pages, self._ranks, self._counts, self._note_gap)
        self._deferred_steps = 0
        self._starved: Any = None  # the request for which this step had no pages
        self._stuck_steps = 0
        self._step_began = 0.0
        self._awaited_in_step = 0
        self._requests: dict[str, _Progress] = {}
        self._loads: list[Load] = []
        self._loads_ordered = 0
        self._loading: dict[str, int] = {}  # tokens, by request
        self._cache_manager = cache_manager
        self._theirs = caller_of_class(SchedulerInterface)
        self._outcomes = Outcomes(self._theirs, client, lambda: next(iter(self._lookups.manifests), None))
        intercept(cache_manager, "allocate_slots", self._around_allocation)
        intercept(pool, "reset_prefix_cache", self._around_reset)
        for report in self._watch.call_workers(report_manifests):
            self._note_report(report)
        self._events = PromptEvents(config, lambda: self._epoch == "") if options.events else None
        if self._events is not None and self._loads_wanted and self._lookups.manifests:
            self._events.start(client, self._lookups.manifests)

    @property
    def is_transferring(self) -> bool:
        return self._saves.is_busy or bool(self._loading)

    def arrived(self, request: Any) -> None:
        """Its lookup starts now, so that the answer is there when its turn comes."""
        if (progress := self._progress_of(request)) is None:
            return
        if len(self._requests) <= _MAX_EARLY_LOOKUPS:
            self._look_up(progress)
        progress.wish = self._hints.take(request.kv_hints, request.session_id, progress.inputs.cache_salt)
        if progress.wish is not None and (prefix := self._prefix(progress, request.num_tokens)):
            if progress.wish.prefetches:
                self._hints.prefetch(self._lookups.manifests, prefix.prompt)
            self._retain(progress.wish, prefix)

    def match(self, request: Any, computed: int) -> int | None:
        """The tokens that can be loaded after the first `computed`, or None until the daemon has answered."""
        self._follow_epoch()
        if (progress := self._progress_of(request)) is None:
            return 0
        self._follow_preemption(progress)
        progress.supplied = computed
        wants_hit = (
            self._loads_wanted
            and not skips_loading(request)
            and not (request.kv_transfer_params or {}).get("do_remote_prefill")
            and progress.failed_loads < _MAX_FAILED_LOADS
            and request.num_tokens - max(1, self._lookahead) >= computed + self._align
        )
        if wants_hit and progress.lookup is None and self._awaited_in_step >= _MAX_AWAITED_IN_STEP:
            return None
        self._step_began = self._step_began or time.monotonic()
        # Without a hit to wait for, the answer still tells which pages needn't be saved.
        self._look_up(progress)
        if not wants_hit or progress.lookup is None:
            return 0
        if progress.lookup.is_awaited(self._step_began):
            self._awaited_in_step += 1
            return None
        hit = progress.lookup.hit
        if hit is None:
            return 0
        if hit.reason == "no_checkpoint" or (hit.reason == "incomplete_window" and self._has_short_windows):
            # State is then kept where this prompt leaves a stored one, for the next that does.
            fork = min(hit.matched_tokens, request.num_tokens - 1) // self._align * self._align
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, fork)
        return max(0, hit.tokens - computed)

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        progress = self._requests.get(request.request_id)
        if progress is None or progress.lookup is None:
            return
        if tokens == 0:
            progress.lookup.release()
            return
        hit = progress.lookup.hit
        assert hit is not None
        pages = []
        for group, table in zip(self._groups, blocks.get_block_ids(), strict=True):
            first = max(group.first_needed_page(hit.tokens), (hit.tokens - tokens) // group.page_tokens)
            pages.append(Pages(first, table[first : hit.tokens // group.page_tokens]))
            assert self._holds.null_page not in pages[-1].ids
        self._loading[request.request_id], progress.supplied = tokens, hit.tokens
        self._loads.append(Load(request.request_id, hit.lease_id, pages))
        self._loads_ordered += 1

    def orders(self, step: Any) -> Orders:
        self._step_began, self._awaited_in_step = 0.0, 0
        if step.num_scheduled_tokens:
            self._follow_epoch()
        for request_id in step.preempted_req_ids or ():
            if progress := self._requests.get(request_id):
                self._follow_preemption(progress)
        self._end_deadlock(step)
        blocks = step.kv_connector_block_state
        for request_id in blocks.req_ids if self._saves_wanted else ():
            if (progress := self._requests.get(request_id)) and progress.inputs.terms.store:
                self._advance(progress, step.num_scheduled_tokens.get(request_id, 0), blocks)
        self._saves.trim()
        loads, self._loads = self._loads, []
        saves = [] if self._defers_saves(step) else self._saves.take_unsent()
        return Orders(loads, saves, self._saves.take_cancelled(), self._lookups.wants_manifests)

    def note_output(self, output: Any) -> None:
        for request_id in output.finished_recving or ():
            tokens, progress = self._loading.pop(request_id, 0), self._requests.get(request_id)
            if not tokens or progress is None or progress.lookup is None:
                continue
            if request_id in output.failed_recving:
                # The daemon has dropped what was damaged, so another lookup finds the rest.
                progress.failed_loads += 1
                self._start_again(progress)
            else:
                progress.lookup.release()
                self._counts["restored_tokens"] += tokens
                progress.has_loaded = True
                progress.tally.first_loaded = progress.supplied - tokens
        if isinstance(report := output.kv_connector_worker_meta, Report):
            self._note_report(report)

    def finished(self, request: Any, tables: Tables) -> None:
        if progress := self._requests.pop(request.request_id, None):
            self._follow_preemption(progress)
            if progress.unsaved is not None:
                self._save(progress, progress.unsaved.finish(tables))
            self._start_again(progress)

    def take_stats(self) -> Stats | None:
        if not self._counts and self._reported_up == self._lookups.is_daemon_up:
            return None
        self._reported_up = self._lookups.is_daemon_up
        stats = Stats.of(self._counts, is_daemon_up=self._reported_up)
        self._counts.clear()
        return stats

    def close(self) -> None:
        self._lookups.close()
        self._hints.close()
        if self._events is not None:
            self._events.close()

    def _retain(self, wish: Wish | None, prefix: Prefix) -> None:
        if wish is not None:
            self._hints.retain(wish, self._lookups.manifests, prefix.prompt)

    def _progress_of(self, request: Any) -> _Progress | None:
        """None if the request isn't cached."""
        inputs = self._watch.inputs_of(request)
        if inputs is None or self._epoch is None or self._lookups.is_off:
            return None
        tally = self._outcomes.tally_of(request)
        tally.number = tally.number or new_request_number()
        return self._requests.setdefault(request.request_id, _Progress(request, inputs, tally))

    def _look_up(self, progress: _Progress) -> None:
        if progress.lookup is not None and progress.lookup.is_stale:
            self._end_lookup(progress)
        tokens = progress.request.num_tokens
        if progress.lookup is None and tokens > self._align and (prefix := self._prefix(progress, tokens)):
            progress.lookup = self._lookups.start(prefix, progress.tally.number)

    def _around_allocation(self, allocate: Any, request: Any, *arguments: Any, **keywords: Any) -> Any:
        blocks = allocate(request, *arguments, **keywords)
        if blocks is None and self._holds.give_way():
            blocks = allocate(request, *arguments, **keywords)
        if blocks is None:
            self._starved = request
        return blocks

    def _end_deadlock(self, step: Any) -> None:
        """vLLM reserves too few pages for what a window group computes after a load, and never preempts a
        request that waits. So loaded requests can fill the cache until none of them can start."""
        is_idle = not (
            step.num_scheduled_tokens or self._loading or self._theirs is None or self._theirs.running
        )
        starved, self._starved = self._starved, None
        self._stuck_steps = self._stuck_steps + 1 if is_idle and starved is not None else 0
        if self._stuck_steps < _MAX_STUCK_STEPS:
            return
        for progress in reversed(self._requests.values()):
            self._follow_preemption(progress)
            if progress.has_loaded:
                progress.failed_loads += 1  # it may load again, but not for ever
                self._unload(progress.request)
                return
        # vLLM still reserves pages for those that were unloaded, and that holds up only other loads.
        if waiting := self._requests.get(starved.request_id):
            waiting.failed_loads = _MAX_FAILED_LOADS

    def _around_reset(self, reset: Any) -> Any:
        """vLLM refuses a reset while anyone has a page, and few of its callers check."""
        if self._theirs is not None and not self._theirs.running:
            for progress in self._requests.values():
                self._follow_preemption(progress)
                if progress.has_loaded:
                    self._unload(progress.request)
            # An executor with several channels may bring this call to a worker before an earlier order.
            if self._loading and set(self._watch.call_workers(await_loads)) == {self._loads_ordered}:
                for request_id in self._loading:
                    self._unload(self._theirs.requests[request_id])
        if self._holds.are_all_that_is_used():
            if self._saves.is_busy:
                orders = Orders(saves=self._saves.take_unsent(), cancelled=self._saves.take_cancelled())
                for report in self._watch.call_workers(drain_saves, orders):
                    self._note_report(report)
            self._holds.lose_all()
        return reset()

    def _unload(self, request: Any) -> None:
        """vLLM preempts only requests that run. One that waits with our pages loses them as in a failure,
        and so does one that was aborted while it loaded."""
        request.num_computed_tokens = 0
        self._cache_manager.free(request)
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            self._theirs.failed_recving_kv_req_ids.add(request.request_id)
        self._outcomes.tally_of(request).first_loaded = None
        if progress := self._requests.get(request.request_id):
            self._start_again(progress)

    def _note_report(self, report: Report) -> None:
        self._lookups.add_manifests(report.manifests)
        self._saves.note(report)
        for request_id, seconds in report.load_seconds:
            self._counts["load_seconds"] += seconds / self._ranks
            if progress := self._requests.get(request_id):
                progress.tally.load_seconds += seconds / self._ranks

    def _note_gap(self, request_id: str) -> None:
        if (progress := self._requests.get(request_id)) and progress.unsaved is not None:
            self._end_lookup(progress)  # what it found may be gone
            progress.unsaved.start_over()

    def _defers_saves(self, step: Any) -> bool:
        """On a CPU, a save would take cores from the prefill that someone's first token waits for."""
        if not self._shares_cores:
            return False
        requests = (each.request for key in step.num_scheduled_tokens if (each := self._requests.get(key)))
        is_prefill = any(request.num_computed_tokens < request.num_prompt_tokens for request in requests)
        defers = is_prefill and self._deferred_steps < _MAX_DEFERRED_STEPS
        self._deferred_steps = self._deferred_steps + 1 if defers and self._saves.has_unsent else 0
        return defers

    def _follow_epoch(self) -> None:
        if (epoch := self._watch.epoch()) != self._epoch:
            # A request that runs on saves no more: its pages are of two sets of weights.
            self._epoch = epoch
            while self._requests:
                self._start_again(self._requests.popitem()[1])

    def _follow_preemption(self, progress: _Progress) -> None:
        if progress.preemptions != progress.request.num_preemptions:
            progress.preemptions = progress.request.num_preemptions
            self._start_again(progress)

    def _start_again(self, progress: _Progress) -> None:
        self._end_lookup(progress)
        if progress.unsaved is not None:
            progress.unsaved.release()
        progress.unsaved, progress.has_loaded, progress.supplied = None, False, 0

    def _end_lookup(self, progress: _Progress) -> None:
        if progress.lookup is not None:
            progress.lookup.release()
            progress.lookup = None

    def _prefix(self, progress: _Progress, tokens: int) -> Prefix | None:
        """None if it is no longer certain which adapter the request has."""
        assert self._epoch is not None
        adapter = progress.inputs.adapter
        digest = "" if adapter is None else adapter.digest()
        if digest is None:
            return None
        progress.token_ids.extend(progress.request.all_token_ids[len(progress.token_ids) : tokens])
        return Prefix(
            np.array(progress.token_ids[:tokens], np.uint32),
            progress.inputs.media,
            progress.inputs.salt(digest, self._epoch),
            progress.inputs.terms,
            None if adapter is None else (adapter.path, digest),
        )

    def _advance(self, progress: _Progress, scheduled: int, blocks: Any) -> None:
        request = progress.request
        if progress.unsaved is None:
            if request.num_computed_tokens >= progress.supplied + self._align:
                # With pages from another connector, it isn't certain what computed them.
                self._start_again(self._requests.pop(request.request_id))
                return
            # vLLM's own cache may have pages that were restored lossily, or by another connector.
            is_wary = self._lookups.is_lossy or not self._is_alone
            progress.unsaved = Unsaved(
                self._config, self._groups, self._holds, request.num_computed_tokens, is_wary=is_wary
            )
        if progress.lookup is not None and (hit := progress.lookup.hit) is not None:
            progress.unsaved.saved = max(progress.unsaved.saved, hit.tokens)
            progress.has_hit = hit.tokens > 0
            self._end_lookup(progress)
        self._save(progress, progress.unsaved.advance(request, scheduled, blocks))

    def _save(self, progress: _Progress, due: Iterable[Due]) -> None:
        for tokens, hold in due:
            if (prefix := self._prefix(progress, tokens + self._lookahead)) is None:
                self._holds.release(hold)
            else:
                retain = functools.partial(self._retain, progress.wish, prefix)
                self._saves.add(
                    progress.request.request_id, prefix, hold, retain, continues_a_hit=progress.has_hit
                )
