"""Cuts a rank's cache into parts, each with a manifest, so that other ranks and engines can share them.

Every tensor-parallel rank has the same MLA latents, so they are one part. Dense attention is cut by heads, in
a way that doesn't depend on the number of ranks. All else is a part of the rank's own.
"""

import math
from dataclasses import dataclass
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group

import statecache

from .._digests import digest_of
from .._options import Options
from ._groups import MAX_PARTS, Group, alignment_of, block_tokens_of
from ._identity import kernels_of
from ._pools import Layer, Pool

# Any usual number of ranks divides this one.
_HEAD_SHARDS = 8


@dataclass(frozen=True)
class Part:
    manifest: statecache.Manifest
    pools: list[list[Pool]]  # for each group
    is_saved_here: bool  # of the ranks that have the same part, one saves it


@dataclass(frozen=True)
class _Cut:
    kind: str
    shard: int
    shards: int
    is_first_copy: bool
    heads: slice


def _all_heads(config: Any, layers: list[Layer], ranks: int) -> int | None:
    """The model's KV heads, if the layers can be cut by them."""
    counts = {layer.separate_heads for layer in layers}
    if len(counts) != 1 or (own := counts.pop()) is None:
        return None
    # With more ranks than heads, neighbours have the same head. A layer doesn't say so, and the config speaks
    # for all layers only in a plain model. To take copies for different heads only costs space.
    stated: int = config.model_config.get_total_num_kv_heads()
    settings = config.model_config.hf_text_config.to_dict()
    is_plain = config.speculative_config is None and not any(
        ("key_value_head" in name or "kv_head" in name or "per_layer" in name or "block_configs" in name)
        and name != "num_key_value_heads"
        for name in settings
    )
    return stated if own == 1 and is_plain and ranks % stated == 0 else own * ranks


def _cuts(config: Any, layers: list[Layer]) -> list[_Cut]:
    """For the layers that aren't latents."""
    rank, ranks, stages = get_tp_group().rank_in_group, get_tp_group().world_size, get_pp_group().world_size
    heads = _all_heads(config, layers, ranks)
    if heads is None:
        return [_Cut("rank", rank, ranks, True, slice(None))]
    holders = min(ranks, heads)
    shards = math.lcm(math.gcd(heads, _HEAD_SHARDS), holders)
    if (shards + 1) * stages > MAX_PARTS:
        shards = holders
    holder, copy = divmod(rank, ranks // holders)
    own, width = shards // holders, heads // shards
    return [
        _Cut("heads", holder * own + i, shards, copy == 0, slice(i * width, (i + 1) * width))
        for i in range(own)
    ]


def parts_of(
    config: Any,
    groups: list[Group],
    layers: list[list[Layer]],
    identity: dict[str, Any],
    options: Options,
) -> list[Part]:
    """`layers` has those of each group, and `identity` is the engine's."""
    tensor, pipeline = get_tp_group(), get_pp_group()
    has_room = (tensor.world_size + 1) * pipeline.world_size <= MAX_PARTS
    every = [layer for own in layers for layer in own]
    latents = [
        layer for layer in every if layer.is_replicated and (has_room or all(x.is_replicated for x in every))
    ]
    others = [layer for layer in every if layer not in latents]
    cuts = [(cut, others) for cut in (_cuts(config, others) if others else ())]
    if latents:
        cuts.append((_Cut("latent", 0, 1, tensor.rank_in_group == 0, slice(None)), latents))
    storage = dict(options.storage or {})
    paging = {
        "statecache.page_tokens": str(alignment_of(groups)),
        "statecache.lookahead_tokens": str(config.num_prefill_lookahead_tokens),
    }
    # What all parts of one engine agree on, and as few others as can be. Stages may differ in their layers.
    kernels, page_layout = kernels_of(config), config.cache_config.kv_cache_layout
    shape = (kernels, [cut.shards for cut, _ in cuts[:1]]) if pipeline.world_size == 1 else tensor.world_size
    whole = digest_of([identity, storage, paging, page_layout, pipeline.world_size, shape])

    def part(cut: _Cut, chosen: list[Layer]) -> Part:
        pools = [
            [pool for layer in own if layer in chosen for pool in layer.pools(cut.heads)] for own in layers
        ]
        placed = [(pool, group) for group, own in zip(groups, pools, strict=True) for pool in own]
        layout = [
            (pool.name, pool.array.shape[1:], pool.splits, pool.packed, group) for pool, group in placed
        ]
        extra = {
            "kernels": kernels,
            "layout": digest_of([cut.kind, page_layout, layout, [x.shapes for x in chosen]]),
            "statecache.part_of": whole,
        }
        topology = {
            "tensor": {"size": cut.shards, "rank": cut.shard},
            "pipeline": {"size": pipeline.world_size, "rank": pipeline.rank_in_group},
        }
        manifest = {
            "version": 1,
            "label": f"{config.model_config.served_model_name} on vLLM",
            "identity": identity | {"topology": topology, "extra": identity["extra"] | paging | extra},
            "block_tokens": block_tokens_of(groups),
            "storage": storage,
            "tensors": [pool.describe(group) for pool, group in placed],
        }
        return Part(statecache.Manifest(manifest), pools, cut.is_first_copy)

    return [part(cut, chosen) for cut, chosen in cuts]
