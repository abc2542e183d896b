"""Which frequencies a model with longrope or dynamic rope runs with.

vLLM picks longrope's short or long factors by max_model_len, once, as it builds the model. It may lower
max_model_len afterwards to fit the memory, so only the modules know which factors they got.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .._digests import digest_of
from .._guard import log
from .._model_config import has_length_dependent_rope


def _transformers_ropes(module: Any) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    """For each type of layer: the kind that the module acts as, its config, and its buffers' prefix."""
    kinds = getattr(module, "rope_type", None)
    stated = getattr(getattr(module, "config", None), "rope_parameters", None)
    if not (kinds and stated and hasattr(module, "max_seq_len_cached")):
        return
    if isinstance(kinds, Mapping):
        yield from ((kind, stated[layers], f"{layers}_") for layers, kind in kinds.items())
    else:
        yield kinds, stated, ""


def _switches_at(model: torch.nn.Module) -> Iterator[int]:
    """A module of Transformers that vLLM left as it was picks its frequencies for each batch, by the longest
    request in it. Up to these lengths it always picks the same."""
    for module in model.modules():
        for kind, stated, _ in _transformers_ropes(module):
            if kind == "longrope":
                yield stated["original_max_position_embeddings"]
            elif "dynamic" in kind:
                yield module.original_max_seq_len


def _longrope_factors(model: torch.nn.Module) -> list[str]:
    factors = set()
    for module in model.modules():
        if hasattr(module, "use_long_rope"):
            factors.add("long" if module.use_long_rope else "short")
        for kind, stated, prefix in _transformers_ropes(module):
            if stated.get("rope_type") == "longrope":
                name = "original_inv_freq" if kind == "longrope" else "inv_freq"
                # Rounded, since the last bit depends on the device.
                factors.add(digest_of([f"{each:.3e}" for each in getattr(module, prefix + name).tolist()]))
    return sorted(factors)


def rope_of(
    models: Sequence[torch.nn.Module], settings: Mapping[str, Any], max_model_len: int
) -> dict[str, str] | None:
    """What the identity needs beside the config. `models` has the model, and then its draft if there is one.

    None, with a warning, if a token's state depends on more than the tokens before it.
    """
    limit = min((length for model in models for length in _switches_at(model)), default=max_model_len)
    if max_model_len > limit:
        log.warning(
            "statecache: nothing is stored or restored, because this model changes its rope for a whole "
            "batch once a request passes %d tokens; pass --max-model-len %d",
            limit,
            limit,
        )
        return None
    factors = [" ".join(_longrope_factors(model)) for model in models]
    extra = {"longrope": ", ".join(factors)} if any(factors) else {}
    # Dynamic rope is scaled once too, and a few models scale it for max_model_len.
    if has_length_dependent_rope(settings) and not any(factors[:1]):
        extra["max_model_len"] = str(max_model_len)
    return extra
