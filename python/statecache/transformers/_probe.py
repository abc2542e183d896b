"""Learns how a model uses its cache, by running it on a few tokens."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from ._bypass import Bypass
from ._layout import Layout

_TOKENS = 6


@dataclass(frozen=True)
class Traits:
    layout: Layout
    resumes_stepwise: bool  # it heeds cached state only when it is given one token at a time
    forward_s: float  # the time of a forward pass on one token


def forward(model: Any, input_ids: torch.Tensor, cache: DynamicCache, **inputs: Any) -> Any:
    """Feeds those tokens after the ones that the cache holds."""
    if model._supports_logits_to_keep():
        inputs["logits_to_keep"] = 1
    # The class's own, since the instance's is ours.
    prepared = type(model).prepare_inputs_for_generation(model, input_ids, cache=cache, use_cache=True, **inputs)
    return model(**prepared, return_dict=True)


def clock(device: torch.device) -> float:
    """The time, once the device has done its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def probe(model: Any) -> Traits:
    ids = torch.arange(3, 3 + 2 * _TOKENS, device=model.device)[None]

    def prefilled(tokens: int) -> DynamicCache:
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        forward(model, ids[:, :tokens], cache, is_first_iteration=True)
        return cache

    sample = prefilled(_TOKENS)
    layout = Layout(model.config, sample, _TOKENS)
    state = layout.extract(sample, 0, _TOKENS)

    longer = layout.extract(prefilled(2 * _TOKENS), 0, 2 * _TOKENS)
    for slot in layout.slots:
        tensor, later = state[slot.name].float(), longer[slot.name].float()
        if later.shape != slot.shape_at(2 * _TOKENS):
            raise Bypass(f"the model's {slot.name} doesn't grow by a row for each token")
        # The bound is far above rounding, even with quantized activations.
        has_start = slot.role != "state" and later.shape[2] == 2 * _TOKENS
        if has_start and (later[:, :, :_TOKENS] - tensor).norm() > 0.5 * tensor.norm():
            raise Bypass(f"the model's {slot.name} depends on later tokens")

    def heeds(field: str, tokens: int) -> bool:
        """Whether NaN in that kind of state reaches the logits, which needs no tolerance."""
        poisoned = {slot.name: state[slot.name] * torch.nan for slot in layout.slots if slot.field == field}
        if not poisoned:
            return True
        cache = layout.build(state | poisoned, _TOKENS)
        return bool(forward(model, ids[:, _TOKENS : _TOKENS + tokens], cache).logits.isnan().any())

    fields = ("conv_states", "recurrent_states")
    resumes_stepwise = not all(heeds(field, 2) for field in fields)
    if resumes_stepwise and not all(heeds(field, 1) for field in fields):
        raise Bypass("the model ignores the fixed state in its cache")

    cache = layout.build(state, _TOKENS)
    times = []
    for position in range(_TOKENS, _TOKENS + 2):
        started = clock(model.device)
        forward(model, ids[:, position : position + 1], cache)
        times.append(clock(model.device) - started)
    return Traits(layout, resumes_stepwise, min(times))
