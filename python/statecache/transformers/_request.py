"""One call's prefill: restores its prompts' prefixes, and computes the rest."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

import statecache

from .._outcome import MIN_TIMED_TOKENS
from .._terms import Terms
from ._batch import Batch, Row
from ._costs import Costs
from ._layout import Tensors, are_finite
from ._plan import MIN_GAIN_TOKENS, Step, share_prefixes
from ._probe import Traits, clock
from ._rope import Rope
from ._saver import Saver
from ._store import Store
from ._turns import TurnEnd, Turns


@dataclass(frozen=True)
class Binding:
    """What holds for a model while its identity stays the same."""

    identity: dict[str, Any]
    device: torch.device
    rope: Rope
    manifests: Mapping[str | None, statecache.Manifest]  # by rope regime
    traits: Traits
    costs: Costs


@dataclass(frozen=True)
class Settings:
    salt: str
    terms: Terms
    number: int  # to the daemon each distinct prompt is a request, known by this plus its row
    always_restore: bool
    predictions: int  # 0 if the call wants the prompts' state alone, and no logits
    max_positions: int | None
    turns: Turns | None  # None if no reply will follow


@dataclass
class _Lookup:
    """What is known of one distinct prompt."""

    is_storable: bool = False  # the daemon answers, and would get no state that is wrong
    hit: statecache.Hit | None = None
    stored_tokens: int = 0
    checkpoint_at: int = 0  # where the prompt left a known prefix, if a checkpoint is wanted there
    turn_end: TurnEnd = TurnEnd()  # noqa: RUF009
    restored_tokens: int = 0
    restore_seconds: float = 0.0


class _Fork(NamedTuple):
    cache: DynamicCache
    restored_tokens: int
    is_stored: bool  # or on its way there


class Request:
    """For one thread."""

    def __init__(
        self,
        binding: Binding,
        store: Store,
        settings: Settings,
        batch: Batch,
        is_unchanged: Callable[[], bool],
    ) -> None:
        self.batch = batch
        self._store, self._settings = store, settings
        self._device, self._costs = binding.device, binding.costs
        self._manifest = binding.manifests[batch.regime.name]
        self.traits = binding.traits
        self._layout = binding.traits.layout
        time_to_live = settings.terms.time_to_live
        self.saver = Saver(store, self._manifest, self._layout, settings.salt, time_to_live, is_unchanged)
        self._lookups = {row: _Lookup() for row in batch.distinct}
        self._timed_tokens, self._timed_seconds = 0, 0.0
        self.is_answered = False

    @property
    def restored_tokens(self) -> tuple[int, ...]:
        return tuple(self._lookups[row.twin or row].restored_tokens for row in self.batch.rows)

    def look_up(self) -> bool:
        """False if the daemon gave no answer, and the request will neither restore nor store."""
        for row, lookup in self._lookups.items():
            self._look_up(row, lookup)
        self.is_answered = any(lookup.is_storable for lookup in self._lookups.values())
        return self.is_answered

    def prefill(self, plain_prefill: Callable[[], Any]) -> tuple[DynamicCache, Any]:
        """Gives a cache that holds all the prompts and, with predictions, the model's last output."""
        steps = self._plan()
        if self.is_answered and self._gains_by_row(steps):
            result = self._prefill_by_row(steps)
        else:
            outputs = self._prefill_together(plain_prefill)
            result = outputs.get("cache"), outputs
        self._report()
        return result

    def save_prompts(self, cache: DynamicCache) -> None:
        for row, lookup in self._lookups.items():
            if lookup.turn_end.is_guess or not lookup.turn_end.tokens_from_end:
                self.saver.save(row, cache, row.index, row.prompt)
        self.saver.commit()

    def open_capture(self, row: Row, stored_tokens: int) -> None:
        predictions = max(self._settings.predictions, 1)
        # Generation that is open-ended is admitted for what the model has positions for.
        if positions := self._settings.max_positions:
            predictions = min(predictions, max(positions - len(row.prompt), 0) + 1)
        self.saver.open(row, stored_tokens, predictions)

    def close(self) -> None:
        for lookup in self._lookups.values():
            self._release(lookup)
        self.saver.close()

    def _max_start(self, row: Row) -> int:
        """For a prediction the last token is always computed."""
        return len(row.prompt) - min(self._settings.predictions, 1)

    def _look_up(self, row: Row, lookup: _Lookup) -> None:
        store, settings, limit = self._store, self._settings, self._max_start(row)
        hit = store.attempt(
            lambda: store.client.lookup(
                self._manifest,
                statecache.Prompt(row.prompt, salt=settings.salt),
                max_tokens=limit,
                request=settings.number + row.index,
                timeout=store.timeout,
            )
        )
        if hit is None:
            return
        lookup.is_storable = True
        lookup.hit = hit if hit.tokens else None
        lookup.stored_tokens = hit.tokens
        if not settings.terms.store or not self._layout.needs_checkpoints:
            return
        first_split = self.batch.regime.min_tokens
        if settings.turns:
            turn_end = settings.turns.end_of(row.prompt, hit.tokens)
            if len(row.prompt) - turn_end.tokens_from_end >= max(first_split, hit.tokens):
                lookup.turn_end = turn_end
        known = min(hit.matched_tokens, limit)
        if known >= max(first_split, hit.tokens + MIN_GAIN_TOKENS):
            lookup.checkpoint_at = known

    @staticmethod
    def _release(lookup: _Lookup) -> None:
        if lookup.hit:
            lookup.hit.release()
        lookup.hit = None

    def _read_s(self, tokens: int) -> float:
        return self._costs.read_s(self._manifest.size(tokens).raw_bytes)

    def _is_worth_resuming(self, row: Row, tokens: int, read_s: float = 0.0) -> bool:
        resume_s = read_s + self._costs.resume_s(len(row.prompt) - tokens)
        return self._settings.always_restore or resume_s < self._costs.prefill_s(len(row.prompt))

    def _plan(self) -> list[Step]:
        steps = []
        for row, lookup in self._lookups.items():
            start = lookup.hit.tokens if lookup.hit else 0
            if start and not self._is_worth_resuming(row, start, self._read_s(start)):
                self._costs.note_skipped_read()
                start = 0
            steps.append(Step(row, start, self._max_start(row)))
        return share_prefixes(steps, self.batch.regime.min_tokens, self._is_worth_resuming)

    def _step_s(self, step: Step) -> float:
        costs, tokens = self._costs, len(step.row.prompt) - step.start
        compute_s = costs.resume_s(tokens) if step.start else costs.prefill_s(tokens)
        read_s = self._read_s(step.start) if step.start and not step.donor else 0
        return read_s + compute_s + len(step.forks - {step.start}) * costs.forward_s

    def _gains_by_row(self, steps: list[Step]) -> bool:
        """Each row has its own start, so using them means giving up the batch for the prefill."""
        if any(lookup.checkpoint_at for lookup in self._lookups.values()):
            return True
        if len(steps) == len(self.batch.rows) and not any(step.start for step in steps):
            return False
        together_s = self._costs.prefill_s(len(self.batch.rows) * self.batch.columns)
        if self._settings.always_restore or sum(map(self._step_s, steps)) < together_s:
            return True
        if any(step.start and not step.donor for step in steps):
            self._costs.note_skipped_read()
        return False

    def _open(self, row: Row, stored_tokens: int = 0) -> None:
        lookup = self._lookups[row]
        self._release(lookup)
        if lookup.is_storable and self._settings.terms.store:
            self.open_capture(row, max(stored_tokens, lookup.stored_tokens))

    def _timed(self, tokens: int, compute: Callable[[], Any]) -> Any:
        started = clock(self._device)
        outputs = compute()
        seconds = clock(self._device) - started
        self._costs.note_prefill(tokens, seconds)
        if tokens >= MIN_TIMED_TOKENS:
            self._timed_tokens += tokens
            self._timed_seconds += seconds
        return outputs

    def _prefill_together(self, plain_prefill: Callable[[], Any]) -> Any:
        batch = self.batch
        for row in batch.distinct:
            self._open(row)
        # Padding is on the left, so every row's turn ends in about the same column.
        split = batch.columns - max(lookup.turn_end.tokens_from_end for lookup in self._lookups.values())
        if split == batch.columns or any(split - row.padding < batch.regime.min_tokens for row in batch.rows):
            for lookup in self._lookups.values():
                lookup.turn_end = TurnEnd()
            return self._timed(len(batch.rows) * batch.columns, plain_prefill)
        cache = self._layout.new_cache()
        self._timed(len(batch.rows) * split, lambda: batch.feed(cache, 0, split))
        for row in batch.distinct:
            self.saver.save(row, cache, row.index, row.prompt[: split - row.padding])
        self.saver.commit()
        return batch.feed(cache, split, batch.columns)

    def _prefill_by_row(self, steps: list[Step]) -> tuple[DynamicCache, Any]:
        batch, layout = self.batch, self._layout
        forks: dict[tuple[Step, int], _Fork] = {}
        if len(batch.rows) == 1 and not batch.rows[0].padding:
            return self._run(steps[0], forks)
        last_takers = {(step.donor, step.start): step for step in steps if step.donor}
        state: Tensors = {}
        logits: dict[Row, torch.Tensor] = {}
        # Each row's own cache goes before the next is made, which halves the peak of memory.
        for step in steps:
            cache, outputs = self._run(step, forks)
            for row in batch.rows:
                if (row.twin or row) is step.row:
                    layout.place(
                        state,
                        len(batch.rows),
                        row.index,
                        layout.extract(cache, 0, len(row.prompt)),
                        batch.columns,
                    )
            del cache
            if self._settings.predictions:
                logits[step.row], outputs.cache = outputs.logits[:, -1:], layout.new_cache()
            if step.donor and last_takers[step.donor, step.start] is step:
                del forks[step.donor, step.start]
        cache = layout.build(state, batch.columns)
        if self._settings.predictions:
            outputs.logits, outputs.cache = torch.cat([logits[row.twin or row] for row in batch.rows]), cache
        return cache, outputs

    def _run(self, step: Step, forks: dict[tuple[Step, int], _Fork]) -> tuple[DynamicCache, Any]:
        row, lookup = step.row, self._lookups[step.row]
        if step.donor:
            fork = forks[step.donor, step.start]
            cache, done = self._layout.copy(fork.cache, step.start), step.start
            lookup.restored_tokens = min(fork.restored_tokens, lookup.stored_tokens)
            # Restored rows may be lossy, and so are never put.
            self._open(row, step.start if fork.is_stored else fork.restored_tokens)
        else:
            cache = self._restore(lookup) if step.start else self._layout.new_cache()
            done = lookup.restored_tokens
            self._open(row)

        length, outputs, start = len(row.prompt), None, done
        is_storing = self.saver.saved_tokens(row) is not None
        checkpoints = (
            {lookup.checkpoint_at, length - lookup.turn_end.tokens_from_end} if is_storing else set()
        )
        for stop in sorted({length, *step.forks, *(tokens for tokens in checkpoints if tokens >= done)}):
            if stop > done:
                cache, outputs = self._advance(row, cache, done, stop, may_restart=done > start)
                done = stop
            if self._layout.needs_checkpoints and (stop < length or stop in step.forks):
                self.saver.save(row, cache, 0, row.prompt[:stop])
                self.saver.commit()
            if stop in step.forks:
                is_stored = self.saver.saved_tokens(row) is not None
                forks[step, stop] = _Fork(self._layout.copy(cache, stop), lookup.restored_tokens, is_stored)
        return cache, outputs

    def _advance(
        self, row: Row, cache: DynamicCache, begin: int, end: int, *, may_restart: bool
    ) -> tuple[DynamicCache, Any]:
        if begin and self.traits.resumes_stepwise:
            if not may_restart or self._costs.resume_s(end - begin) <= self._costs.prefill_s(end):
                return cache, self.batch.feed(cache, begin, end, row)
            cache, begin = self._layout.new_cache(), 0
        return cache, self._timed(end - begin, lambda: self.batch.feed(cache, begin, end, row))

    def _restore(self, lookup: _Lookup) -> DynamicCache:
        hit = lookup.hit
        assert hit is not None
        tensors = self._layout.allocate(hit.tokens)
        # Past the time that computing would take, waiting gains nothing.
        timeout = self._store.timeout + self._costs.prefill_s(hit.tokens)

        started = time.perf_counter()
        if not self._store.attempt(lambda: self._store.read(hit, tensors, timeout)):
            lookup.stored_tokens = 0  # what was damaged has been dropped, and is put again
            return self._layout.new_cache()
        if not are_finite(tensors):
            self._store.warn_once(
                "stored state has NaN or infinity, so its prompt is computed. Remove it with "
                "`statecache evict --writer NAME`, or `statecache clear --manifest %s`",
                self._manifest.id,
            )
            lookup.is_storable = False  # a put would only extend it
            return self._layout.new_cache()
        cache = self._layout.build(tensors, hit.tokens)
        lookup.restore_seconds = clock(self._device) - started
        self._costs.note_read(self._manifest.size(hit.tokens).raw_bytes, lookup.restore_seconds)
        lookup.restored_tokens = hit.tokens
        return cache

    def _report(self) -> None:
        for row, lookup in self._lookups.items():
            is_first = row.index == 0  # which carries the whole batch's prefill
            outcome = statecache.Outcome(
                request=self._settings.number + row.index,
                prompt_tokens=len(row.prompt),
                restored_tokens=lookup.restored_tokens,
                restore_seconds=lookup.restore_seconds,
                prefill_tokens=self._timed_tokens if is_first else 0,
                prefill_seconds=self._timed_seconds if is_first else 0.0,
            )
            self._store.client.report(self._manifest, outcome)
