"""Learns how a model uses its cache, by running it on a few tokens."""

import inspect
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from ._bypass import Bypass
from ._layout import Layout, Slot, Tensors

_TOKENS = 6
_PADDING = 3
_EARLY_LAYERS = 4
_FAR_ABOVE_ROUNDING = 0.5  # even with quantized activations


@dataclass(frozen=True)
class Traits:
    layout: Layout
    resumes_stepwise: bool  # it heeds cached state only when it is given one token at a time
    ignores_padding: bool  # a row has the same state with left padding as without
    forward_s: float  # the time of a forward pass on one token


def forward(model: Any, input_ids: torch.Tensor, cache: DynamicCache, **inputs: Any) -> Any:
    """Feeds those tokens after the ones that the cache holds."""
    if model._supports_logits_to_keep():
        inputs["logits_to_keep"] = 1
    # The class's own, since the instance's is ours.
    prepared = type(model).prepare_inputs_for_generation(
        model, input_ids, cache=cache, use_cache=True, **inputs
    )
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


def _rounds_coarsely(model: Any) -> bool:
    is_quantized = getattr(model.config, "quantization_config", None) is not None
    return bool(model.dtype.itemsize < 4 or is_quantized or torch.is_autocast_enabled(model.device.type))


def _comparable(model: Any, slots: list[Slot]) -> list[Slot]:
    """Rounding grows with depth: in a real bfloat16 model, two runs' last layers can differ by half."""
    if not _rounds_coarsely(model):
        return slots
    early = sorted({slot.layer for slot in slots})[:_EARLY_LAYERS]
    return [slot for slot in slots if slot.layer in early]


def _agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _ignores_padding(model: Any, layout: Layout, ids: torch.Tensor, state: Tensors) -> bool:
    """Some models count positions from the first column, and in others a bias turns padding into state."""
    mask = torch.nn.functional.pad(torch.ones_like(ids), (_PADDING, 0))
    inputs = {"attention_mask": mask}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    elif layout.has_rows:
        return False
    cache = layout.new_cache()
    forward(model, torch.cat([ids[:, -_PADDING:], ids], dim=1), cache, is_first_iteration=True, **inputs)
    padded = layout.extract(cache, 0, ids.shape[1])
    tolerance = 0.05 if _rounds_coarsely(model) else 1e-3
    slots = _comparable(model, layout.slots)
    return all(_agree(padded[slot.name], state[slot.name], tolerance) for slot in slots)


def probe(model: Any) -> Traits:
    with torch.no_grad():
        return _probe(model)


def _probe(model: Any) -> Traits:
    ids = torch.arange(3, 3 + 2 * _TOKENS, device=model.device)[None]

    takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def feed(cache: DynamicCache, begin: int, end: int) -> Any:
        inputs = (
            {"position_ids": torch.arange(begin, end, device=ids.device)[None]} if takes_positions else {}
        )
        return forward(model, ids[:, begin:end], cache, is_first_iteration=begin == 0, **inputs)

    def prefilled(tokens: int) -> DynamicCache:
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        if feed(cache, 0, tokens).get("cache") is not cache:
            raise Bypass("the model keeps state outside its cache")
        return cache

    sample = prefilled(_TOKENS)
    layout = Layout(model.config, sample, _TOKENS)
    if layout.has_window and not _knows_windows(model.config.get_text_config(decoder=True)):
        raise Bypass("the config has a sliding window that the model's attention doesn't use")
    state = layout.extract(sample, 0, _TOKENS)

    longer = layout.extract(prefilled(2 * _TOKENS), 0, 2 * _TOKENS)
    for slot in layout.slots:
        if longer[slot.name].shape != slot.shape_at(2 * _TOKENS):
            raise Bypass(f"the model's {slot.name} doesn't grow by a row for each token")
    whole = [slot for slot in layout.slots if slot.role != "state" and slot.rows(2 * _TOKENS) == 2 * _TOKENS]
    for slot in _comparable(model, whole):
        if not _agree(longer[slot.name][:, :, :_TOKENS], state[slot.name], _FAR_ABOVE_ROUNDING):
            raise Bypass(f"the model's {slot.name} depends on later tokens")

    def heeds(field: str, tokens: int) -> bool:
        """Whether NaN in that kind of state reaches the logits, which needs no tolerance."""
        poisoned = {slot.name: state[slot.name] * torch.nan for slot in layout.slots if slot.field == field}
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
    ignores_padding = _ignores_padding(model, layout, ids[:, :_TOKENS], state)
    return Traits(layout, resumes_stepwise, ignores_padding, min(times))
