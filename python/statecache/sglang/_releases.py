"""The release of SGLang that is served, and the names that we need of it."""

import re

import sglang

from .._engines import first_lack

RELEASE = (1, 0)  # pyproject.toml's extra has the same range

# By module or class, the attributes that are used, and the methods that are overridden or intercepted.
_NAMES = {
    "disaggregation.kv_events": "BlockRemoved BlockStored StorageMedium uses_dynamo_format",
    "distributed.communication_op": "control_request_all_gather_object",
    "lora.lora:LoRAAdapter": "added_tokens_embeddings config embedding_layers layers scaling",
    "managers.req:Req": (
        "_user_cache_salt cache_key_token_ids cached_tokens cached_tokens_storage extra_key kv_hints lora_id "
        "media_prefix_identity multimodal_inputs session_id"
    ),
    "managers.schedule_batch:ScheduleBatch": "decoding_reqs extend_num_tokens forward_mode launch_ts reqs",
    "managers.scheduler:Scheduler": (
        "_add_request_to_queue _on_step_launch _on_step_processed _process_input_request "
        "_record_kv_event_lora_name flush_cache init_request_dispatcher record_weight_version_change"
    ),
    "managers.utils": "is_health_check_generate_req",
    "mem_cache.hicache_storage": "PoolHitPolicy PoolName PoolTransferResult l3_page_span",
    "mem_cache.hicache_storage:HiCacheStorage": (
        "batch_exists_v2 batch_get_v1 batch_get_v2 batch_set_v1 batch_set_v2 on_host_pools_registered "
        "pending_kv_events publishes_kv_events rank_keyed_mha_drafts take_kv_events"
    ),
    "mem_cache.hicache_storage:HiCacheStorageConfig": "is_rank_replicated is_storage_writer",
    "mem_cache.memory_pool_host": "LogicalHostPool",
    "mem_cache.pool_host.mamba:MambaPoolHost": "_iter_page_tensors",
    "mem_cache.pool_host.mha": "AsymmetricMHATokenToKVPoolHost MHATokenToKVPoolHost",
    "mem_cache.pool_host.mla": "MLATokenToKVPoolHost",
    "mem_cache.radix_cache:RadixKey": "page_aligned",
    "mem_cache.unified_cache.unified_tree_core_interface:UnifiedTreeCoreInterface": (
        "build_storage_backup_spec prefetch_anchor_info snapshot_buffer_backup"
    ),
    "mem_cache.utils": "get_storage_hash_str hash_str_to_int64",
    "runtime_context": (
        "get_disagg get_exec get_lora get_mm get_model get_observability get_parallel get_spec"
    ),
}


def check() -> None:
    """Raises ImportError unless the installed SGLang can be served."""
    served = f"statecache supports SGLang {'.'.join(map(str, RELEASE))}"
    advice = "pip install 'statecache[sglang]' installs that"
    version = sglang.__version__
    if tuple(int(number) for number in re.findall(r"\d+", version)[:2]) != RELEASE:
        raise ImportError(f"{served}, and this is {version}; {advice}")
    if lack := first_lack("sglang.srt", _NAMES):
        raise ImportError(f"{served}, but {lack[0]} of this {version} lacks {lack[1]}; {advice}")
