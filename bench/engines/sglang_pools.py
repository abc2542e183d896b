"""SGLang's real host pools without an engine, for the benchmark and the tests."""

from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls


def host_pool_of(device_pool: Any, kind: Any, pages: int, layout: str, **more: Any) -> Any:
    return kind(
        device_pool.get_device_pool_infos()[0].buffer_info,
        1.0,
        0,
        device_pool.page_size,
        layout,
        pin_memory=False,
        device_capacity_tokens=device_pool.size,
        start_layer=0,
        end_layer=device_pool.layer_num,
        host_token_capacity=pages * device_pool.page_size,
        **more,
    )


def dense_pools(
    pages: int,
    page_size: int,
    layout: str,
    shape: tuple[int, int, int],
    dtype: Any = torch.bfloat16,
    **more: Any,
) -> tuple[Any, Any]:
    """The device's pool and the host's. `shape` is layers, heads, and values a head."""
    layers, heads, values = shape
    device = MHATokenToKVPool(page_size, page_size, dtype, heads, values, layers, "cpu", False, **more)
    kind = get_mha_host_pool_cls(device.get_device_pool_infos()[0].buffer_info)
    return device, host_pool_of(device, kind, pages, layout)


def storage_config(extra_config: dict[str, Any], **changes: Any) -> Any:
    """As SGLang's controller makes it for one rank of a dense model."""
    ranks = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1}
    model = {"is_mla_model": False, "is_page_first_layout": True, "model_name": "model-dtype_bfloat16"}
    return HiCacheStorageConfig(
        **ranks | model | changes, enable_storage_metrics=False, extra_config=extra_config
    )
