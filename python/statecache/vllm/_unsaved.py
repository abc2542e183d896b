"""Follows the pages that a request computes, and says when they are due to be saved."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ._groups import Group, alignment_of, block_tokens_of, has_short_windows
from ._holds import Hold, Holds
from ._messages import Pages

Tables = Sequence[list[int]]  # for each group, a request's block ids
Due = tuple[int, Hold]  # a length, and the pages up to it that the store lacks. The receiver owns the hold.

# With short windows, each save also has a set of them, which is larger than the rows of several blocks.
_BLOCKS_BETWEEN_WINDOWS = 8


class Unsaved:
    """From a request's first step until it ends or is preempted. For the scheduler's thread."""

    def __init__(
        self, config: Any, groups: list[Group], holds: Holds, computed_from: int, *, is_wary: bool
    ) -> None:
        """With `is_wary`, it offers only the pages that the request computes itself."""
        self.saved = 0  # the length that the store has, or will have
        self._groups = groups
        self._align = alignment_of(groups)
        self._has_short_windows = has_short_windows(groups)
        # vLLM keeps windows at every multiple of this, or with 0 at none. None stands for every page.
        retention = config.cache_config.prefix_cache_retention_interval
        self._retention: int = self._align if retention is None else retention
        self._reply_tokens = block_tokens_of(groups)
        if self._has_short_windows:
            self._reply_tokens = self._retention or self._reply_tokens * _BLOCKS_BETWEEN_WINDOWS
        self._state_groups = sum(group.is_state for group in groups)
        self._holds = holds
        self._lookahead: int = config.num_prefill_lookahead_tokens
        self._computed_from = computed_from
        self._first_offered = computed_from if is_wary else 0
        self._reached = 0  # the latest length that could be saved
        self._hold: Hold | None = None  # the pages from `saved` to there

    def advance(self, request: Any, scheduled: int, blocks: Any) -> Iterator[Due]:
        """For a step that computes `scheduled` tokens. `blocks` is vLLM's KVConnectorBlockState."""
        # Tokens beyond num_tokens are guesses, and a draft model's rows depend on the tokens after them.
        computed = request.num_computed_tokens + scheduled - max(0, self._lookahead - 1)
        end = min(computed, request.num_tokens - self._lookahead)
        offered = blocks.boundary_state_offloads.get(request.request_id, ())
        for tokens, states in self._lengths(request, end, offered):
            if tokens <= max(self.saved, self._reached, self._computed_from):
                continue
            tables = blocks.get_block_ids(request.request_id)
            if self._has_short_windows and self._has_left_a_window(tables, tokens):
                continue
            ends_a_block = tokens // self._reply_tokens > self._reached // self._reply_tokens
            self._reached = tokens
            self._collect(tables, states)
            # A reply is saved a block at a time and at its end, since each save is a file.
            if states or ends_a_block or request.num_computed_tokens < request.num_prompt_tokens:
                yield from self._take()

    def finish(self, tables: Tables) -> Iterator[Due]:
        if self._reached > self.saved and not self._state_groups:
            self._collect(tables, {})
        return self._take()

    def start_over(self) -> None:
        """The next save offers all of the request's pages, and the store takes those that it lacks."""
        self.saved = 0
        self.release()

    def release(self) -> None:
        if self._hold is not None:
            self._holds.release(self._hold)
            self._hold = None

    def _lengths(
        self, request: Any, end: int, offered: Iterable[tuple[int, int, int]]
    ) -> list[tuple[int, dict[int, Pages]]]:
        """The lengths at which every group has its pages after this step, each with its fixed state."""
        if self._state_groups == 0:
            stops = {end, *(self._window_stops(request, end) if self._has_short_windows else ())}
            return [(stop // self._align * self._align, {}) for stop in sorted(stops) if stop <= end]
        states: dict[int, dict[int, Pages]] = {}
        for index, page, tokens in offered:
            if tokens % self._align == 0 and tokens <= end:
                first = self._groups[index].first_needed_page(tokens)
                states.setdefault(tokens, {})[index] = Pages(first, [page])
        return [
            (tokens, pages) for tokens, pages in sorted(states.items()) if len(pages) == self._state_groups
        ]

    def _window_stops(self, request: Any, end: int) -> Iterator[int]:
        """Where later prompts are likely to hit: at a fork, and where the same prompt would."""
        yield request.shared_prefix_boundary
        yield request.num_prompt_tokens - max(1, self._lookahead)
        if self._retention:
            yield from range(end // self._retention * self._retention, self._reached, -self._retention)

    def _has_left_a_window(self, tables: Tables, tokens: int) -> bool:
        """A step that accepts several guesses may take a window of a few tokens past that length."""
        return any(
            self._holds.null_page in table[group.first_needed_page(tokens) : tokens // group.page_tokens]
            for group, table in zip(self._groups, tables, strict=True)
            if group.window_pages
        )

    def _collect(self, tables: Tables, states: dict[int, Pages]) -> None:
        """Holds the pages as they come, since vLLM frees those that leave a window."""
        start = max(self.saved, self._first_offered)
        earlier = self._hold.pages if self._hold is not None and not self._hold.is_lost else None
        pages = []
        for index, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            end = self._reached // group.page_tokens
            if group.is_state:
                pages.append(states[index])
                continue
            if group.is_ring:
                pages.append(Pages(end, []))
                continue
            if len(table) < end:
                self.release()
                return
            run = earlier[index] if earlier else Pages(-(-start // group.page_tokens), [])
            ids = run.ids + table[run.first + len(run.ids) : end]
            if self._holds.null_page in ids:
                ids = ids[len(ids) - ids[::-1].index(self._holds.null_page) :]
            if self._has_short_windows and group.window_pages:
                ids = ids[-group.window_pages :]
            pages.append(Pages(end - len(ids), ids))
        hold = self._holds.take(pages)
        self.release()
        self._hold = hold

    def _take(self) -> Iterator[Due]:
        hold, self._hold = self._hold, None
        if hold is not None and not hold.is_lost:
            self.saved = self._reached
            yield self._reached, hold
