"""What the adapter can't key safely, and so leaves to transformers."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import DynamicCache

_PLAIN_INPUTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}
# A multimodal model's processor gives these for plain text too, as zeros.
MEDIA_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")
_CALLERS_OWN = ("cache", "past_key_values", "cache_params", "position_ids", "custom_generate")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


class BypassWarning(UserWarning):
    """A call ran without statecache. Each cause is reported once for a model."""


class Bypass(Exception):
    """Its text is the cause."""


def _drops_out(module: torch.nn.Module) -> bool:
    """In training mode."""
    if isinstance(module, torch.nn.Dropout):
        return bool(module.p)
    rates = (value for name, value in vars(module).items() if "drop" in name or "jitter" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def is_causal(model: Any) -> bool:
    text = model.config.get_text_config(decoder=True)
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return not is_bidirectional and bool(getattr(text, "is_causal", True))


def check_model(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise Bypass("the model has an encoder")
    if not model._supports_default_dynamic_cache():
        raise Bypass("the model keeps its state in a form of its own, and not in a DynamicCache")
    # An adapter that is added after eval() comes with its dropout on.
    if model.training or any(module.training and _drops_out(module) for module in model.modules()):
        raise Bypass("the model is in training mode; call eval()")
    if not is_causal(model):
        raise Bypass("the model's attention isn't causal")


def check_arguments(arguments: Mapping[str, Any], config: Any) -> None:
    """Those of `generate`, before it has added its own."""
    if config.is_assistant:
        raise Bypass("the model is another's assistant")
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise Bypass(f"the call decodes by {mode}")
    for name in _CALLERS_OWN:
        if arguments.get(name) is not None:
            raise Bypass(f"the call gives its own {name}")
    if config.token_healing:
        raise Bypass("token_healing changes the prompt after its positions are set")
    if arguments.get("synced_gpus"):
        raise Bypass("the call is synced with other processes")


def check_plain_text(model: Any, inputs: Mapping[str, Any], known: Collection[str]) -> None:
    """Beside those that are `known`, the model's inputs must ask for nothing."""
    for name, value in inputs.items():
        if name in known or value is None or (isinstance(value, dict) and not value):
            continue
        if name.startswith("output_") and value is False:
            continue
        if name in MEDIA_TYPE_INPUTS and hasattr(model.config, "vision_config") and not value.any():
            continue
        raise Bypass(f"the call has {name}")


def check_inputs(model: Any, arguments: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    """What `generate` is about to give the model, beside the tokens."""
    check_plain_text(model, inputs, _PLAIN_INPUTS)
    cache = inputs.get("cache")
    if cache is None:
        check_model(model)  # generate makes no cache for a model that has a kind of its own
        config = arguments.get("generation_config")
        if arguments.get("use_cache", getattr(config, "use_cache", None)) is False:
            raise Bypass("the call has use_cache=False")
        raise Bypass("the model's config turns its cache off; pass use_cache=True")
    if type(cache) is not DynamicCache or cache.offloading:
        raise Bypass("the call asks for a cache_implementation other than the dynamic one")


def left_padding(input_ids: torch.Tensor, mask: torch.Tensor | None) -> list[int]:
    """The number of padding columns in each row."""
    if mask is None:
        return [0] * len(input_ids)
    if mask.shape != input_ids.shape or not ((mask == 0) | (mask == 1)).all():
        raise Bypass("the call has a custom attention mask")
    if not (mask[:, -1].all() and (mask[:, 1:] >= mask[:, :-1]).all()):
        raise Bypass("the attention mask has zeros other than left padding")
    padding: list[int] = (mask == 0).sum(dim=1).tolist()
    return padding
