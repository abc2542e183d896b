"""The connector in the scheduler's process: it decides what is loaded and saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import statecache

from .._digests import digest_of
from .._options import Options
from ._groups import Group, alignment_of, block_tokens_of
from ._lookups import Lookup, Lookups
from ._messages import MAX_PAGES, EndedSaves, Load, Orders, Pages, Prefix
from ._saves import Saves
from ._watch import Inputs, Watch

_MAX_FAILED_LOADS = 3

Tables = Sequence[list[int]]  # for each group, a request's block ids


@dataclass
class _Progress:
    request: Any
    inputs: Inputs
    lookup: Lookup | None = None
    failed_loads: int = 0
    # The rest starts again when the request is preempted.
    computed_from: int | None = None
    saved: int = 0
    # The latest length that could be saved, with those of its pages that vLLM might free: windows and state.
    reached: int = 0
    kept: dict[int, Pages] = field(default_factory=dict)


class Scheduler:
    """For vLLM's scheduler thread. No call waits for the daemon."""

    def __init__(self, config: Any, groups: list[Group], options: Options, block_pool: Any) -> None:
        self._groups = groups
        self._align = alignment_of(groups)
        self._block_tokens = block_tokens_of(groups)
        self._loads_wanted = config.kv_transfer_config.is_kv_consumer
        self._saves_wanted = config.kv_transfer_config.is_kv_producer
        self._watch = Watch(config)
        self._last_epoch: str | None = ""
        self._null_page = block_pool.null_block.block_id
        self._lookups = Lookups(options, self._align)
        self._saves = Saves(block_pool)
        self._is_lossy = False
        self._requests: dict[str, _Progress] = {}
        self._loads: list[Load] = []

    @property
    def is_saving(self) -> bool:
        return self._saves.is_busy

    def set_manifests(self, manifests: list[statecache.Manifest]) -> None:
        self._lookups.manifests = manifests
        self._is_lossy = any(tensor.store is not None for each in manifests for tensor in each.tensors)

    def arrived(self, request: Any) -> None:
        self._watch.inputs_of(request)

    def match(self, request: Any, computed: int) -> int | None:
        """The tokens that can be loaded after the first `computed`, or None until the daemon has answered."""
        inputs, epoch = self._watch.inputs_of(request), self._epoch()
        if inputs is None or epoch is None:
            return 0
        progress = self._requests.setdefault(request.request_id, _Progress(request, inputs))
        if progress.lookup is not None and progress.lookup.is_stale:
            self._end_lookup(progress)
        wants_hit = (
            self._loads_wanted
            and not request.skip_reading_prefix_cache
            and progress.failed_loads < _MAX_FAILED_LOADS
            and request.num_tokens - 1 >= computed + self._align
        )
        if not wants_hit:
            return 0
        if progress.lookup is None:
            # The last token is always computed, for its logits.
            if (prefix := self._prefix(progress, request.num_tokens - 1)) is None:
                return 0
            progress.lookup = self._lookups.start(prefix)
        if progress.lookup.is_awaited:
            return None
        hit = progress.lookup.hit
        if hit is None:
            return 0
        if hit.reason == "no_checkpoint":
            # vLLM then keeps state where this prompt leaves a stored one, for the next that does.
            fork = min(hit.matched_tokens, request.num_tokens - 1) // self._align * self._align
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, fork)
        return max(0, hit.tokens - computed)

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        progress = self._requests.get(request.request_id)
        if progress is None or progress.lookup is None:
            return
        hit = progress.lookup.hit
        if tokens == 0:
            progress.lookup.release()
            return
        assert hit is not None
        pages = []
        for group, table in zip(self._groups, blocks.get_block_ids(), strict=True):
            first = max(group.first_needed_page(hit.tokens), (hit.tokens - tokens) // group.page_tokens)
            pages.append(Pages(first, table[first : hit.tokens // group.page_tokens]))
            assert self._null_page not in pages[-1].ids
        progress.saved = hit.tokens
        self._loads.append(Load(request.request_id, hit.lease_id, pages))

    def orders(self, step: Any) -> Orders:
        if step.num_scheduled_tokens:
            self._epoch()
        for request_id in step.preempted_req_ids or ():
            if progress := self._requests.get(request_id):
                self._start_again(progress)
        blocks = step.kv_connector_block_state
        for request_id in blocks.req_ids if self._saves_wanted else ():
            if progress := self._requests.get(request_id):
                self._advance(progress, step.num_scheduled_tokens.get(request_id, 0), blocks)
        loads, self._loads = self._loads, []
        return Orders(loads, self._saves.take_unsent())

    def note_output(self, output: Any) -> None:
        for request_id in output.finished_recving or ():
            if (progress := self._requests.get(request_id)) and progress.lookup is not None:
                progress.lookup.release()
                if request_id in output.failed_recving:
                    # The daemon has dropped what was damaged, so another lookup finds the rest.
                    progress.failed_loads += 1
                    self._start_again(progress)
        if isinstance(ended := output.kv_connector_worker_meta, EndedSaves):
            self._saves.note_ended(ended.ranks, len(self._lookups.manifests))

    def finished(self, request: Any, tables: Tables) -> None:
        if progress := self._requests.pop(request.request_id, None):
            self._save(progress, tables)
            self._start_again(progress)

    def drop_kept_pages(self) -> None:
        for progress in self._requests.values():
            self._keep(progress, 0, {})

    def close(self) -> None:
        self._lookups.close()

    def _epoch(self) -> str | None:
        epoch = self._watch.epoch() if self._lookups.manifests else None
        if epoch != self._last_epoch:
            # A request that runs on saves no more: its pages are of two sets of weights.
            self._last_epoch = epoch
            while self._requests:
                self._start_again(self._requests.popitem()[1])
        return epoch

    def _prefix(self, progress: _Progress, tokens: int) -> Prefix | None:
        """None if it is no longer certain which adapter the request has."""
        inputs = progress.inputs
        adapter = None
        if inputs.adapter is not None:
            if (digest := inputs.adapter.digest()) is None:
                return None
            adapter = (inputs.adapter.path, digest)
        parts = [inputs.cache_salt, adapter[1] if adapter else "", self._last_epoch]
        token_ids = np.array(progress.request.all_token_ids[:tokens], np.uint32)
        return Prefix(token_ids, inputs.media, digest_of(parts) if any(parts) else "", adapter)

    def _end_lookup(self, progress: _Progress) -> None:
        if progress.lookup is not None:
            progress.lookup.release()
            progress.lookup = None

    def _start_again(self, progress: _Progress) -> None:
        self._end_lookup(progress)
        self._keep(progress, 0, {})
        progress.computed_from, progress.saved = None, 0

    def _keep(self, progress: _Progress, tokens: int, pages: dict[int, Pages]) -> None:
        self._saves.pin(pages.values())
        self._saves.unpin(progress.kept.values())
        progress.reached, progress.kept = tokens, pages

    def _advance(self, progress: _Progress, scheduled: int, blocks: Any) -> None:
        request = progress.request
        if progress.computed_from is None:
            progress.computed_from = request.num_computed_tokens
        # Draft tokens lie beyond num_tokens.
        end = min(request.num_computed_tokens + scheduled, request.num_tokens)
        offered = blocks.boundary_state_offloads.get(request.request_id, ())
        for tokens, states in self._lengths(end, offered):
            if (
                not max(progress.saved, progress.reached, progress.computed_from)
                < tokens
                <= MAX_PAGES * self._align
            ):
                continue
            tables = blocks.get_block_ids(request.request_id)
            if (windows := self._windows(progress, tokens, tables)) is None:
                continue
            self._keep(progress, tokens, states | windows)
            # A reply is saved a block at a time and at its end, since each save is a file.
            if (
                states
                or request.num_computed_tokens < request.num_prompt_tokens
                or tokens % self._block_tokens == 0
            ):
                self._save(progress, tables)

    def _lengths(
        self, end: int, offered: Iterable[tuple[int, int, int]]
    ) -> list[tuple[int, dict[int, Pages]]]:
        """The lengths at which every group has its pages after this step, each with its fixed state."""
        state_groups = sum(group.is_state for group in self._groups)
        if state_groups == 0:
            return [(end // self._align * self._align, {})]
        states: dict[int, dict[int, Pages]] = {}
        for index, page, tokens in offered:
            if tokens % self._align == 0 and tokens <= end:
                states.setdefault(tokens, {})[index] = Pages(
                    self._groups[index].first_needed_page(tokens), [page]
                )
        return [(tokens, pages) for tokens, pages in sorted(states.items()) if len(pages) == state_groups]

    def _first_own_page(self, progress: _Progress, group: Group) -> int:
        """Rows that were restored lossily are never put, and vLLM's own cache may have some."""
        return -(-(progress.computed_from or 0) // group.page_tokens) if self._is_lossy else 0

    def _windows(self, progress: _Progress, tokens: int, tables: Tables) -> dict[int, Pages] | None:
        """None if a window has lost a page."""
        windows = {}
        for index, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            if group.window_pages:
                first = end = tokens // group.page_tokens
                own = self._first_own_page(progress, group)
                while first > own and table[first - 1] != self._null_page:
                    first -= 1
                if first > max(own, group.first_needed_page(tokens)):
                    return None
                windows[index] = Pages(first, table[first:end])
        return windows

    def _save(self, progress: _Progress, tables: Tables) -> None:
        if progress.reached <= progress.saved or (prefix := self._prefix(progress, progress.reached)) is None:
            return
        pages = []
        for index, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            first = self._first_own_page(progress, group)
            pages.append(
                progress.kept.get(index) or Pages(first, table[first : progress.reached // group.page_tokens])
            )
        self._saves.add(prefix, pages)
        progress.saved = progress.reached
        self._keep(progress, 0, {})
