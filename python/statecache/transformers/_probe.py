"""Learns how a model uses its cache, by running it on a few tokens."""

import bisect
import inspect
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from ._bypass import Bypass
from ._callables import origin_of, package_of
from ._layout import Layout, Tensors, are_finite
from ._slots import PendingGroup, PooledRows, Slot

_TOKENS = 6
_PADDING = 3
_EARLY_LAYERS = 4
_MAX_PADDED_COLUMNS = 1 << 20
_FAR_ABOVE_ROUNDING = 0.5  # even with quantized activations
_WINDOW_MASKS = (
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
    "create_masks_for_generate",
)
_OUTPUTS_WITHOUT_COLUMNS = {"cache", "rope_deltas"}


@dataclass(frozen=True)
class Traits:
    layout: Layout
    resumes_stepwise: bool  # it heeds cached state only when it is given one token at a time
    max_padded_columns: int  # up to this width of a batch, left padding leaves a row's state as it is
    gives_only_kept_logits: bool  # it heeds logits_to_keep, and returns nothing else for each token
    counts_from_zero: bool  # given no position_ids; RoBERTa counts from its padding token's id
    forward_s: float  # the time of a forward pass on one token


def forward(model: Any, input_ids: torch.Tensor, cache: DynamicCache, **inputs: Any) -> Any:
    """Feeds those tokens after the ones that the cache holds."""
    if model._supports_logits_to_keep():
        inputs["logits_to_keep"] = 1
    # The class's own, since the instance's is ours.
    prepared = type(model).prepare_inputs_for_generation(
        model, input_ids, cache=cache, use_cache=True, **inputs
    )
    prepared.setdefault("cache", cache)  # Phi-3 drops it when given many tokens, to compute them afresh
    return model(**prepared, return_dict=True)


def clock(device: torch.device) -> float:
    """The time, once the device has done its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _knows_windows(config: Any) -> bool:
    """A stray setting, as a converted model may have, shortens the cache although a prefill sees it all."""
    kind = type(config)
    settings = {*dir(kind), *inspect.signature(kind.__init__).parameters, *kind.attribute_map}
    return any("window" in name or "sliding" in name or name == "attention_chunk_size" for name in settings)


def _masks_by_window(model: Any) -> bool:
    """Moshi's config has a window too, which only its cache heeds. Remote code may mask in any way."""
    if package_of(type(model)) != "transformers":
        return True
    files = {origin_of(type(module)) for module in model.modules()}
    return any(name in vars(sys.modules[file]) for file in files for name in _WINDOW_MASKS)


def _rounds_coarsely(model: Any) -> bool:
    is_quantized = getattr(model.config, "quantization_config", None) is not None
    return bool(model.dtype.itemsize < 4 or is_quantized or torch.is_autocast_enabled(model.device.type))


def _comparable(model: Any, slots: list[Slot]) -> list[Slot]:
    """Rounding grows with depth: in a real bfloat16 model, two runs' last layers can differ by half."""
    if not _rounds_coarsely(model):
        return slots
    early = sorted({slot.layer for slot in slots})[:_EARLY_LAYERS]
    early += [slot.layer for slot in slots if isinstance(slot, PooledRows)][:1]
    return [slot for slot in slots if slot.layer in early]


def _agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _is_same_state(model: Any, layout: Layout, actual: Tensors, expected: Tensors) -> bool:
    tolerance = 0.05 if _rounds_coarsely(model) else 1e-3
    slots = _comparable(model, layout.slots)
    return all(_agree(actual[slot.name], expected[slot.name], tolerance) for slot in slots)


class _RecordingCache(DynamicCache):  # type: ignore[misc]
    """Notes how many tokens each stream pools into a row, which only the model's calls say."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.group_sizes: dict[tuple[int, str], int] = {}

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> Any:
        update = super().update_compressed_states
        call = inspect.signature(update).bind(*args, **kwargs)
        call.apply_defaults()
        self.group_sizes[call.arguments["layer_idx"], call.arguments["name"]] = call.arguments["group_size"]
        return update(*args, **kwargs)


class _ShiftedCache(DynamicCache):  # type: ignore[misc]
    """Reports further columns of padding before those that it holds, so that a far column costs no memory."""

    def __init__(self, cache: DynamicCache, columns: int, mask_columns: int) -> None:
        """The masks get `mask_columns` of them."""
        self.__dict__.update(vars(cache))
        self._shift, self._mask_shift = columns, mask_columns

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(super().get_seq_length(layer_idx)) + self._shift

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.get_seq_length(layer_idx) - self._shift + self._mask_shift

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        length, offset = super().get_mask_sizes(query_length, layer_idx)
        return length, offset + self._mask_shift


def takes_positions(model: Any) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def _first_column_that_counts(model: Any, layout: Layout, padded: DynamicCache, token: torch.Tensor) -> int:
    """Llama 4, for one, scales its queries by their column from 8,192 on. This feeds one token in different
    columns. The shapes stay the same, so a model that ignores the column gives the same bits."""
    held = _PADDING + _TOKENS
    state: Tensors = {}
    layout.place(state, 1, 0, layout.extract(padded, 0, _TOKENS), held)

    def feed(cache: DynamicCache, padding: int) -> Tensors:
        mask = torch.nn.functional.pad(token.new_ones(1, _TOKENS + 1), (padding, 0))
        inputs = {"position_ids": torch.full_like(token, _TOKENS)} if takes_positions(model) else {}
        logits = forward(model, token, cache, attention_mask=mask, **inputs).logits
        return {"logits": logits} | layout.extract(cache, 0, _TOKENS + 1)

    def feed_in(column: int) -> Tensors:
        # Sparse attention indexes the cache by the mask's columns, so there those must all exist.
        mask_shift = 0 if layout.is_compressed else column - held
        return feed(
            _ShiftedCache(layout.build(state, held), column - held, mask_shift), _PADDING + mask_shift
        )

    expected = feed_in(held)
    # A restored batch has zeros for its padding's state. GIT attends to that state, whatever the mask says.
    if not _is_same_state(model, layout, feed(padded, _PADDING), expected):
        return 0

    def counts(column: int) -> bool:
        try:
            return not all(map(torch.equal, feed_in(column).values(), expected.values()))
        except (RuntimeError, ValueError):
            return True  # it works with the columns in a way that this can't follow

    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    end = min(positions or _MAX_PADDED_COLUMNS, _MAX_PADDED_COLUMNS)
    if end <= held or not counts(end - 1):
        return end
    return bisect.bisect_left(range(end - 1), True, lo=held + 1, key=counts)


def _max_padded_columns(model: Any, layout: Layout, ids: torch.Tensor, state: Tensors) -> int:
    """Some models count positions from the first column, and in others a bias turns padding into state."""
    mask = torch.nn.functional.pad(torch.ones_like(ids), (_PADDING, 0))
    inputs = {"attention_mask": mask}
    if takes_positions(model):
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    elif layout.has_rows:
        return 0
    cache = layout.new_cache()
    forward(model, torch.cat([ids[:, -_PADDING:], ids], dim=1), cache, is_first_iteration=True, **inputs)
    padded = layout.extract(cache, 0, ids.shape[1])
    if not _is_same_state(model, layout, padded, state):
        return 0
    return _first_column_that_counts(model, layout, cache, ids[:, :1])


def probe(model: Any) -> Traits:
    with torch.no_grad():
        return _probe(model)


def _probe(model: Any) -> Traits:
    ids = torch.arange(3, 3 + 2 * _TOKENS, device=model.device)[None]

    def feed(cache: DynamicCache, begin: int, end: int) -> Any:
        inputs = (
            {"position_ids": torch.arange(begin, end, device=ids.device)[None]}
            if takes_positions(model)
            else {}
        )
        return forward(model, ids[:, begin:end], cache, is_first_iteration=begin == 0, **inputs)

    def prefilled(tokens: int) -> Any:
        cache = _RecordingCache(model.config.get_text_config(decoder=True))
        outputs = feed(cache, 0, tokens)
        if outputs.get("cache") is not cache:
            raise Bypass("the model keeps state outside its cache")
        return outputs

    first = prefilled(_TOKENS)
    sample = first.cache
    gives_only_kept_logits = first.logits.shape[1] == 1 and first.keys() - _OUTPUTS_WITHOUT_COLUMNS == {
        "logits"
    }
    layout = Layout(model.config, sample, _TOKENS, sample.group_sizes)
    if layout.has_window and not (
        _knows_windows(model.config.get_text_config(decoder=True)) and _masks_by_window(model)
    ):
        raise Bypass("the config has a sliding window that the model's attention doesn't use")
    state = layout.extract(sample, 0, _TOKENS)
    if not are_finite(state):
        raise Bypass("the model computes NaN or infinity")

    unpositioned = layout.new_cache()
    forward(model, ids[:, :_TOKENS], unpositioned, is_first_iteration=True)
    counts_from_zero = _is_same_state(model, layout, layout.extract(unpositioned, 0, _TOKENS), state)

    rebuilt = layout.build(state, _TOKENS)
    for slot in layout.slots:
        layers = sample.layers[slot.layer], rebuilt.layers[slot.layer]
        if isinstance(slot, PendingGroup) and not torch.equal(*map(slot.whole, layers)):
            raise Bypass(f"the model's {slot.name} holds more than the tokens of its unfinished group")

    rows = layout.extract(prefilled(2 * _TOKENS).cache, 0, 2 * _TOKENS)
    for slot in layout.slots:
        if rows[slot.name].shape != slot.shape_at(2 * _TOKENS):
            raise Bypass(f"the model's {slot.name} doesn't grow by a row for each token")
    whole = [
        slot for slot in layout.slots if slot.role != "state" and rows[slot.name].shape[-2] == 2 * _TOKENS
    ]
    for slot in _comparable(model, whole):
        if not _agree(rows[slot.name][..., :_TOKENS, :], state[slot.name], _FAR_ABOVE_ROUNDING):
            raise Bypass(f"the model's {slot.name} depends on later tokens")

    def heeds(field: str, tokens: int) -> bool:
        """Whether NaN in that kind of state reaches the logits, which needs no tolerance."""
        slots = [slot for slot in layout.slots if slot.field == field and slot.dtype.is_floating_point]
        poisoned = {slot.name: state[slot.name] * torch.nan for slot in slots}
        if not poisoned:
            return True
        cache = layout.build(state | poisoned, _TOKENS)
        return bool(feed(cache, _TOKENS, _TOKENS + tokens).logits.isnan().any())

    fields = ("conv_states", "recurrent_states")
    resumes_stepwise = not all(heeds(field, 2) for field in fields)
    if resumes_stepwise and not all(heeds(field, 1) for field in fields):
        raise Bypass("the model ignores the fixed state in its cache")

    cache = layout.build(state, _TOKENS)
    times = []
    for position in range(_TOKENS, _TOKENS + 2):
        started = clock(model.device)
        feed(cache, position, position + 1)
        times.append(clock(model.device) - started)
    max_padded_columns = _max_padded_columns(model, layout, ids[:, :_TOKENS], state)
    return Traits(
        layout, resumes_stepwise, max_padded_columns, gives_only_kept_logits, counts_from_zero, min(times)
    )
