"""One call of `generate`: restores its prompts' prefixes, and stores what it computes."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

import statecache

from .._outcome import MIN_TIMED_TOKENS
from .._terms import Terms
from ._bypass import MEDIA_TYPE_INPUTS, Bypass, left_padding
from ._costs import Costs
from ._layout import are_finite
from ._probe import Traits, clock, forward
from ._store import Store

# Nearly all prompts share their first few tokens, and a checkpoint is too large to spend on those.
_MIN_CHECKPOINT_GAIN_TOKENS = 16


@dataclass(frozen=True)
class Binding:
    """What holds for a model while its identity stays the same."""

    identity: dict[str, Any]
    device: torch.device
    manifest: statecache.Manifest
    traits: Traits
    costs: Costs


@dataclass
class _Sequence:
    """One row of the batch."""

    row: int
    padding: int
    prompt: list[int]
    twin: "_Sequence | None" = None  # an earlier row with the same prompt, as beams have
    hit: statecache.Hit | None = None
    checkpoint_at: int = 0  # where the prompt left a known prefix, if a checkpoint is wanted there
    restored_tokens: int = 0
    restore_seconds: float = 0.0
    capture: statecache.Capture | None = None
    captured_tokens: int = 0
    is_storable: bool = False  # the daemon answers, and would get no state that is wrong
    uncommitted: list[int] | None = None  # the tokens of what the capture has been given since its last put
    has_ended: bool = False


class Request:
    def __init__(
        self,
        model: Any,
        binding: Binding,
        is_unchanged: Callable[[], bool],
        store: Store,
        salt: str,
        terms: Terms,
        number: int,
        always_restore: bool,
        input_ids: torch.Tensor,
        config: Any,
        inputs: dict[str, Any],
    ) -> None:
        """`is_unchanged` tells whether the model is still as it was bound. It reads all the weights.

        To the daemon each distinct prompt is a request, known by `number` plus its row.
        """
        self._model = model
        self._is_unchanged = is_unchanged
        self._max_padded_columns = binding.traits.max_padded_columns
        self._manifest = binding.manifest
        self._layout = binding.traits.layout
        self._resumes_stepwise = binding.traits.resumes_stepwise
        self._costs = binding.costs
        self._store = store
        self._salt = salt
        self._terms = terms
        self._number = number
        self._timed_tokens, self._timed_seconds = 0, 0.0
        self._always_restore = always_restore
        self._config = config
        self._inputs = inputs
        self._input_ids = input_ids
        self._columns = input_ids.shape[1]
        self._end_tokens = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
        self._cache: DynamicCache | None = None
        self._fed = input_ids  # the tokens whose state the cache holds

        paddings = left_padding(input_ids, inputs.get("attention_mask"))
        if any(paddings) and self._columns > self._max_padded_columns:
            width = f" past {self._max_padded_columns} columns" if self._max_padded_columns else ""
            raise Bypass(f"the batch is padded, and padding changes the model's state{width}")
        if any(paddings) and self._layout.has_state and config.prefill_chunk_size == 1:
            raise Bypass("padding reaches the model's fixed state when prefill_chunk_size is 1")
        if self._resumes_stepwise and config.prefill_chunk_size:
            raise Bypass("the model loses its state between the chunks of prefill_chunk_size")
        self._sequences: list[_Sequence] = []
        firsts: dict[tuple[int, ...], _Sequence] = {}
        for row, (tokens, padding) in enumerate(zip(input_ids.tolist(), paddings, strict=True)):
            sequence = _Sequence(row, padding, tokens[padding:])
            if (first := firsts.setdefault(tuple(sequence.prompt), sequence)) is not sequence:
                sequence.twin = first
            self._sequences.append(sequence)
        self._distinct = list(firsts.values())

    @property
    def prompt_tokens(self) -> tuple[int, ...]:
        return tuple(len(sequence.prompt) for sequence in self._sequences)

    @property
    def restored_tokens(self) -> tuple[int, ...]:
        return tuple((sequence.twin or sequence).restored_tokens for sequence in self._sequences)

    def look_up(self) -> bool:
        """False if the daemon gave no answer, and the request will neither restore nor store."""
        for sequence in self._distinct:
            self._look_up(sequence)
        return any(sequence.is_storable for sequence in self._distinct)

    def prefill(self, plain_prefill: Callable[[], Any]) -> Any:
        """Gives the model's output for the prompts' last tokens, with a cache that holds them all."""
        if self._gains_by_row():
            outputs = self._prefill_by_row()
        else:
            if any(sequence.hit for sequence in self._distinct):
                self._costs.note_skipped_read()
            for sequence in self._distinct:
                self._open_capture(sequence)
            started = clock(self._model.device)
            outputs = plain_prefill()
            self._note_prefill(self._input_ids.numel(), clock(self._model.device) - started)
        self._cache = outputs.get("cache")
        self._report()
        return outputs

    def before_step(self, input_ids: torch.Tensor, cache: DynamicCache | None) -> None:
        """The last column is about to be fed. Copying has waited, so as not to delay the first token."""
        if self._cache is None or cache is not self._cache:
            return
        if input_ids.shape[1] == self._columns + 1:
            self._save_prompts()
        if self._config.num_beams > 1:
            self._cache = None  # the winning beam's state is gone by the time that it is known
            return
        self._fed = input_ids
        if len(self._sequences) > 1:
            for sequence, token in zip(self._sequences, input_ids[:, -1].tolist(), strict=True):
                if token in self._end_tokens:
                    self._save_reply(sequence, input_ids.shape[1] - 1)

    def finish(self) -> None:
        if self._cache is None:
            return
        if self._fed.shape[1] == self._columns:
            self._save_prompts()
            return
        # On some devices transformers runs a step too many, and takes it back.
        columns = int(self._cache.get_seq_length(self._layout.slots[0].layer))
        for sequence in self._sequences:
            self._save_reply(sequence, min(columns, self._fed.shape[1]))
        self._commit()

    def close(self) -> None:
        for sequence in self._sequences:
            self._release(sequence)
            if sequence.capture:
                sequence.capture.close()

    def _note_prefill(self, tokens: int, seconds: float) -> None:
        self._costs.note_prefill(tokens, seconds)
        if tokens >= MIN_TIMED_TOKENS:
            self._timed_tokens += tokens
            self._timed_seconds += seconds

    def _report(self) -> None:
        for sequence in self._distinct:
            is_first = sequence.row == 0  # which carries the whole batch's prefill
            outcome = statecache.Outcome(
                request=self._number + sequence.row,
                prompt_tokens=len(sequence.prompt),
                restored_tokens=sequence.restored_tokens,
                restore_seconds=sequence.restore_seconds,
                prefill_tokens=self._timed_tokens if is_first else 0,
                prefill_seconds=self._timed_seconds if is_first else 0.0,
            )
            self._store.client.report(self._manifest, outcome)

    def _key(self, tokens: list[int]) -> statecache.Prompt:
        return statecache.Prompt(tokens, salt=self._salt)

    @staticmethod
    def _release(sequence: _Sequence) -> None:
        if sequence.hit:
            sequence.hit.release()
        sequence.hit = None

    def _look_up(self, sequence: _Sequence) -> None:
        # The last token is always computed, for its logits.
        limit = len(sequence.prompt) - 1
        store = self._store
        hit = store.attempt(
            lambda: store.client.lookup(
                self._manifest,
                self._key(sequence.prompt),
                max_tokens=limit,
                request=self._number + sequence.row,
                timeout=store.timeout,
            )
        )
        if hit is None:
            return
        sequence.is_storable = True
        sequence.hit = hit if hit.tokens else None
        sequence.captured_tokens = hit.tokens
        known = min(hit.matched_tokens, limit)
        needs_checkpoints = self._layout.has_state or self._layout.has_window
        if self._terms.store and needs_checkpoints and known - hit.tokens >= _MIN_CHECKPOINT_GAIN_TOKENS:
            sequence.checkpoint_at = known

    def _restore_gain_s(self, sequence: _Sequence) -> float:
        if sequence.hit is None:
            return 0
        tokens, length = sequence.hit.tokens, len(sequence.prompt)
        restore_s = self._costs.read_s(self._manifest.size(tokens).raw_bytes)
        return self._costs.prefill_s(length) - restore_s - self._costs.resume_s(length - tokens)

    def _gains_by_row(self) -> bool:
        """Each row has its own hit, so using them means giving up the batch for the prefill."""
        if any(
            sequence.checkpoint_at or (self._always_restore and sequence.hit) for sequence in self._distinct
        ):
            return True
        gain_s = sum(max(self._restore_gain_s(sequence), 0) for sequence in self._distinct)
        by_row_s = sum(self._costs.prefill_s(len(sequence.prompt)) for sequence in self._distinct) - gain_s
        return gain_s > 0 and by_row_s < self._costs.prefill_s(self._input_ids.numel())

    def _restore(self, sequence: _Sequence) -> DynamicCache:
        hit = sequence.hit
        if hit is None:
            return self._layout.new_cache()
        if not self._always_restore and self._restore_gain_s(sequence) <= 0:
            self._costs.note_skipped_read()
            return self._layout.new_cache()
        tensors = self._layout.allocate(hit.tokens)
        # Past the time that computing would take, waiting gains nothing.
        timeout = self._store.timeout + self._costs.prefill_s(hit.tokens)

        started = time.perf_counter()
        if not self._store.attempt(lambda: self._store.read(hit, tensors, timeout)):
            sequence.captured_tokens = 0  # what was damaged has been dropped, and is put again
            return self._layout.new_cache()
        if not are_finite(tensors):
            self._store.warn_once(
                "stored state has NaN or infinity, so its prompt is computed. Remove it with "
                "`statecache evict --writer NAME`, or `statecache clear --manifest %s`",
                self._manifest.id,
            )
            sequence.is_storable = False  # a put would only extend it
            return self._layout.new_cache()
        cache = self._layout.build(tensors, hit.tokens)
        sequence.restore_seconds = clock(self._model.device) - started
        self._costs.note_read(self._manifest.size(hit.tokens).raw_bytes, sequence.restore_seconds)
        sequence.restored_tokens = hit.tokens
        return cache

    def _prefill_by_row(self) -> Any:
        results = {}
        for sequence in self._distinct:
            cache = self._restore(sequence)
            self._open_capture(sequence)
            done = sequence.restored_tokens
            if sequence.checkpoint_at and sequence.capture:
                cache = self._advance(sequence, cache, done, sequence.checkpoint_at).cache
                done = sequence.checkpoint_at
                self._save(sequence, cache, 0, sequence.prompt[:done])
                self._commit()
            results[sequence.row] = self._advance(sequence, cache, done, len(sequence.prompt))

        outputs = results[0]
        if len(self._sequences) > 1 or self._sequences[0].padding:
            rows = [(results[(each.twin or each).row], len(each.prompt)) for each in self._sequences]
            batch = self._layout.stack(
                [self._layout.extract(row.cache, 0, n) for row, n in rows], self._columns
            )
            outputs.logits = torch.cat([row.logits[:, -1:] for row, _ in rows])
            outputs.cache = self._layout.build(batch, self._columns)
        self._inputs["cache"] = outputs.cache
        return outputs

    def _advance(self, sequence: _Sequence, cache: DynamicCache, begin: int, end: int) -> Any:
        """Computes tokens [begin, end) of one prompt."""
        step = self._config.prefill_chunk_size or end
        if begin and self._resumes_stepwise:
            step = 1
            was_restored = begin == sequence.restored_tokens
            if not was_restored and self._costs.resume_s(end - begin) > self._costs.prefill_s(end):
                cache, begin, step = self._layout.new_cache(), 0, end
        started = clock(self._model.device)
        for start in range(begin, end, step):
            columns = slice(sequence.padding + start, sequence.padding + min(start + step, end))
            inputs = {
                name: self._row_of(self._inputs[name], sequence.row)[..., columns]
                for name in ("position_ids", *MEDIA_TYPE_INPUTS)
                if self._inputs.get(name) is not None
            }
            tokens = self._row_of(self._input_ids, sequence.row)[:, columns]
            outputs = forward(self._model, tokens, cache, is_first_iteration=start == 0, **inputs)
        if step > 1:
            self._note_prefill(end - begin, clock(self._model.device) - started)
        return outputs

    @staticmethod
    def _row_of(tensor: torch.Tensor, row: int) -> torch.Tensor:
        """Positions may have an axis before the batch's, or one row for all."""
        return tensor.narrow(-2, min(row, tensor.shape[-2] - 1), 1)

    def _open_capture(self, sequence: _Sequence) -> None:
        self._release(sequence)
        if not sequence.is_storable or not self._terms.store:
            return
        predictions = max(self._config.max_length - self._columns, 1)
        # Generation that is open-ended is admitted for what the model has positions for.
        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if positions:
            predictions = min(predictions, max(positions - len(sequence.prompt), 0) + 1)
        shape = statecache.CaptureRequestShape(1, len(sequence.prompt), predictions)
        store = self._store
        sequence.capture = store.attempt(
            lambda: store.queue.open(
                self._manifest,
                shape,
                stored_tokens=sequence.captured_tokens,
                time_to_live=self._terms.time_to_live,
                timeout=store.timeout,
            )
        )

    def _save(self, sequence: _Sequence, cache: DynamicCache, row: int, tokens: list[int]) -> None:
        capture = sequence.capture
        if capture is None or len(tokens) <= sequence.captured_tokens:
            return
        tensors = self._layout.extract(cache, row, len(tokens), len(tokens) - sequence.captured_tokens)
        if not are_finite(tensors):
            self._store.warn_once("the model computed NaN or infinity, so that state isn't stored")
            self._stop_storing(sequence)
            return
        sequence.captured_tokens = len(tokens)

        def copy() -> bool:
            capture.step(len(tokens), tensors)
            return True

        if self._store.attempt(copy):
            sequence.uncommitted = tokens
        else:
            self._stop_storing(sequence)

    @staticmethod
    def _stop_storing(sequence: _Sequence) -> None:
        if sequence.capture:
            sequence.capture.close()
        sequence.capture, sequence.uncommitted, sequence.is_storable = None, None, False

    def _commit(self) -> None:
        """Puts what has been saved, unless a hook or another thread has changed the model meanwhile."""
        if any(sequence.uncommitted for sequence in self._sequences) and not self._is_unchanged():
            self._store.warn_once("the model changed during a call, so that call's state isn't stored")
            for sequence in self._sequences:
                self._stop_storing(sequence)
        for sequence in self._sequences:
            if sequence.capture and sequence.uncommitted:
                commit = functools.partial(sequence.capture.commit, self._key(sequence.uncommitted))
                sequence.uncommitted = None
                if self._store.attempt(commit) is None:
                    self._stop_storing(sequence)

    def _save_prompts(self) -> None:
        assert self._cache is not None
        # Beams have been reordered by now, though only among those of one prompt.
        for sequence in self._distinct:
            self._save(sequence, self._cache, sequence.row, sequence.prompt)
        self._commit()

    def _save_reply(self, sequence: _Sequence, columns: int) -> None:
        assert self._cache is not None
        if sequence.has_ended:
            return
        sequence.has_ended = True
        if sequence.padding and columns > self._max_padded_columns:
            return
        if sequence.twin and sequence.twin.capture:
            sequence.is_storable = True
            sequence.captured_tokens = len(sequence.prompt)
            self._open_capture(sequence)
        tokens = self._fed[sequence.row, sequence.padding : columns].tolist()
        self._save(sequence, self._cache, sequence.row, tokens)
