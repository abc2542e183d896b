"""What the tier must know about the bytes in a rank's pages, which vLLM hands it as opaque chunks."""

from dataclasses import dataclass
from typing import Any

import torch

from ._pools import fp8_dtype_of
from ._releases import cache_group


@dataclass(frozen=True)
class PageFormats:
    floats: torch.dtype | None  # what all the bytes are, so that NaN can be found; None if they are mixed
    # Each compressed layer's bytes and tokens in a row. A platform may pick these, and a chunk's size is that
    # of the largest group, so it doesn't tell them apart.
    compressed: dict[str, tuple[int, str]]


def _floats_of(config: Any) -> torch.dtype | None:
    name = config.cache_config.cache_dtype
    if name in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        # A hybrid model's recurrent state lies in chunks too, and any byte of it may look like an fp8 NaN.
        return None if config.model_config.is_hybrid else fp8_dtype_of(config)
    return config.model_config.dtype if name == "auto" else getattr(torch, name, None)


def page_formats_of(config: Any, cache_config: Any) -> PageFormats:
    """For a worker. Only its config has the cache dtype that the layers chose, such as fp8_ds_mla."""
    attention = {
        name: spec
        for group in map(cache_group, cache_config.kv_cache_groups)
        for name, spec in group.specs.items()
        if hasattr(spec, "head_size")
    }
    compressed = {
        name: (spec.state_content_size_bytes, str(spec.tokens_per_state))
        for name, spec in attention.items()
        if spec.tokens_per_state > 1
    }
    # An indexer's keys are bytes with their scales, and compressed layers share a block with other state.
    is_mixed = compressed or len({(spec.dtype, spec.kv_quant_mode) for spec in attention.values()}) > 1
    return PageFormats(None if is_mixed else _floats_of(config), compressed)
