"""vLLM's cache groups as the connector sees them, and the set-ups that it refuses."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

from vllm.v1.kv_cache_interface import iter_layer_specs

_WHOLE = ("FullAttentionSpec", "MLAAttentionSpec")
_SLIDING = ("SlidingWindowSpec", "SlidingWindowMLASpec")
_STATE = "MambaSpec"
# A draft model's row depends on the token after it.
_DRAFTS_WITHOUT_STATE = ("ngram", "ngram_gpu", "suffix")


def refuse(what: str, advice: str = "") -> NoReturn:
    raise ValueError(f"statecache doesn't support {what}" + (f"; {advice}" if advice else ""))


@dataclass(frozen=True)
class Group:
    """Layers that share a block table."""

    page_tokens: int
    window_pages: int = 0  # the pages before a hit's end that sliding attention reads; 0 for all
    is_state: bool = False

    def first_needed_page(self, tokens: int) -> int:
        kept = 1 if self.is_state else self.window_pages
        return max(0, tokens // self.page_tokens - kept) if kept else 0


def _group_of(spec: Any) -> Group:
    kind = type(spec).__name__
    if kind == _STATE:
        if spec.mamba_cache_mode != "align":
            refuse(
                f"--mamba-cache-mode {spec.mamba_cache_mode}",
                "pass --enable-prefix-caching --mamba-cache-mode align",
            )
        return Group(spec.block_size, is_state=True)
    if kind not in _WHOLE + _SLIDING:
        refuse(f"layers whose cache is a {kind}")
    if spec.tokens_per_state != 1 or not spec.prefix_cacheable:
        refuse(f"a {kind} that is compressed or replayed")
    if spec.kv_quant_mode.name not in ("NONE", "FP8_PER_TENSOR"):
        refuse(f"the KV cache dtype {spec.kv_quant_mode.name.lower()}")
    if kind in _WHOLE:
        if spec.non_causal:
            refuse("attention that isn't causal")
        return Group(spec.block_size)
    reach = spec.sliding_window - 1 + spec.extra_retained_tokens
    return Group(spec.block_size, window_pages=max(1, math.ceil(reach / spec.block_size)))


def groups_of(config: Any, cache_config: Any) -> list[Group]:
    """Raises ValueError, with the name of whatever the connector can't serve."""
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism")
    # Each rank has a scheduler there, and they would disagree on when a lookup or a load has ended.
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        refuse("--distributed-executor-backend external_launcher with several ranks")
    if config.model_config.is_diffusion:
        refuse("diffusion models")
    if config.cache_config.kv_sharing_fast_prefill:
        refuse("--kv-sharing-fast-prefill")
    groups = []
    for group in cache_config.kv_cache_groups:
        if group.host_resident or not group.enable_kv_transfer:
            refuse("cache groups that vLLM keeps from connectors")
        # A pipeline stage may have no layer of a group.
        kinds = [_group_of(spec) for spec in iter_layer_specs(group.kv_cache_spec)]
        groups.append(kinds[0] if kinds else Group(group.kv_cache_spec.block_size))
    if not groups:
        refuse("a model without a KV cache")
    if (drafts := config.speculative_config) is not None and (
        drafts.method not in _DRAFTS_WITHOUT_STATE or any(group.is_state for group in groups)
    ):
        refuse(f"speculative decoding by {drafts.method} with this model")
    return groups


def alignment_of(groups: list[Group]) -> int:
    """Every hit and put is a multiple of it, and so whole pages of every group."""
    return math.lcm(*(group.page_tokens for group in groups))


def block_tokens_of(groups: list[Group]) -> int:
    align = alignment_of(groups)
    return align * math.ceil(256 / align)
