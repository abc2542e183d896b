"""The releases of vLLM that are served, the names that we need of them, and all that differs between them."""

import functools
import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import vllm

from .._engines import first_lack

OLDEST, NEWEST = (0, 32), (0, 36)  # pyproject.toml's extra has the same range
RELEASE = tuple(int(number) for number in re.findall(r"\d+", vllm.__version__)[:2])

_CONNECTOR = "distributed.kv_transfer.kv_connector"
# By module or class, the attributes that are used, and the methods that are overridden or intercepted.
_NAMES = {
    "config:VllmConfig": "instance_id num_prefill_lookahead_tokens",
    "config:AttentionConfig": "indexer_kv_dtype",
    "config:CacheConfig": "prefix_cache_retention_interval",
    "config:ModelConfig": "get_total_num_kv_heads is_diffusion model_weights",
    "config:SpeculativeConfig": "draft_model_config method target_model_config",
    "distributed": "get_pp_group get_tp_group",
    f"{_CONNECTOR}.factory:KVConnectorFactory": "get_connector_class_by_name register_connector",
    f"{_CONNECTOR}.v1.base": "KVConnectorMetadata KVConnectorRole KVConnectorWorkerMetadata SupportsHMA",
    f"{_CONNECTOR}.v1.base:KVConnectorTransferResults": "failed_recving finished_recving",
    f"{_CONNECTOR}.v1.base:KVConnectorBase_V1": (
        "bind_kv_cache_manager build_connector_meta build_connector_worker_meta build_kv_connector_stats "
        "build_prom_metrics get_kv_connector_stats get_num_new_matched_tokens get_transfer_results "
        "handle_preemptions has_pending_push_work on_new_request register_kv_caches request_finished "
        "requires_kv_delivery start_load_kv update_connector_output update_state_after_alloc wait_for_save"
    ),
    f"{_CONNECTOR}.v1.metrics": "KVConnectorPromMetrics KVConnectorStats",
    f"{_CONNECTOR}.v1.multi_connector": "MultiConnector",
    "distributed.kv_events": "AllBlocksCleared BlockRemoved BlockStored KVEventBatch",
    "lora.request:LoRARequest": "load_inplace lora_int_id lora_name lora_path",
    "lora.worker_manager:WorkerLoRAManager": "_load_adapter",
    "model_executor.model_loader.weight_checksum": "_weights",
    "multimodal.hasher:MultiModalHasher": "hash_kwargs",
    "multimodal.inputs:MultiModalFeatureSpec": "data identifier mm_position modality",
    "multimodal.inputs:MultiModalKwargsItem": "get_data",
    "multimodal.inputs:PlaceholderRange": "is_embed length offset",
    "platforms": "current_platform",
    "utils.hashing": "get_hash_fn_by_name",
    "v1.core.block_pool:BlockPool": (
        "blocks free_blocks get_num_free_blocks null_block num_gpu_blocks reset_prefix_cache touch "
        "unpin_blocks"
    ),
    "v1.core.kv_cache_manager:KVCacheBlocks": "get_block_ids",
    "v1.core.kv_cache_manager:KVCacheManager": "allocate_slots block_pool free",
    "v1.core.kv_cache_utils": "hash_block_tokens maybe_convert_block_hash",
    "v1.core.kv_cache_utils:KVCacheBlock": "block_id ref_cnt",
    "v1.core.sched.interface": "SchedulerInterface",
    "v1.core.sched.scheduler:Scheduler": (
        "failed_recving_kv_req_ids finished_recving_kv_req_ids hash_block_size kv_cache_config "
        "kv_event_publisher requests running schedule update_from_output"
    ),
    "v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads get_block_ids req_ids",
    "v1.core.sched.output:SchedulerOutput": (
        "kv_connector_block_state num_scheduled_tokens preempted_req_ids scheduled_encoder_inputs "
        "scheduled_new_reqs scheduled_spec_decode_tokens total_num_scheduled_tokens"
    ),
    "v1.engine.core": "EngineCoreProc",
    "v1.engine.core:EngineCore": (
        "_reset_caches model_executor preprocess_add_request request_block_hasher reset_prefix_cache"
    ),
    "v1.executor.abstract:Executor": "collective_rpc is_sleeping",
    "v1.kv_cache_interface:AttentionSpec": (
        "head_size head_size_v kv_quant_mode num_head_slots num_kv_heads page_size_bytes "
        "state_content_size_bytes tokens_per_state unpadded_page_size_bytes uses_slot_mapping"
    ),
    "v1.kv_cache_interface:MambaSpec": "dtypes shapes",
    "v1.kv_offload.base": (
        "LookupResult Medium RequestOffloadingContext get_offload_group_idx make_offload_key"
    ),
    "v1.kv_offload.base:ReqContext": "get_offload_key_position req_id",
    "v1.kv_offload.tiering.base:JobResult": "successful_keys transfer_time",
    "v1.kv_offload.tiering.base:SecondaryTierManager": (
        "_primary_kv_view block_size_bytes drain_jobs get_finished_jobs has_pending_work lookup "
        "on_new_request on_request_finished on_schedule_end submit_load submit_store"
    ),
    "v1.kv_offload.tiering.base": "SecondaryTierRequestContext" if RELEASE >= (0, 35) else "",
    "v1.kv_offload.tiering.base:TransferJob": (
        "chunk_ids job_id keys req_context" + (" materialize" if RELEASE >= (0, 36) else "")
    ),
    "v1.metrics.stats:PrefillStats": "num_cached_tokens num_local_cached_tokens num_prompt_tokens",
    "v1.outputs:KVConnectorOutput": "failed_recving finished_recving kv_connector_worker_meta",
    "v1.request:Request": (
        "all_token_ids block_hashes cache_salt kv_hints kv_transfer_params lora_request mm_features "
        "num_computed_tokens num_preemptions num_prompt_tokens num_tokens prefill_stats prompt_embeds "
        "resumable session_id shared_prefix_boundary update_block_hashes "
        + ("skip_reading_external_kv" if RELEASE >= (0, 34) else "skip_reading_prefix_cache")
    ),
    "v1.worker.worker_base": "WorkerBase",
}


def check() -> None:
    """Raises ImportError unless the installed vLLM can be served."""
    served = f"statecache supports vLLM {'.'.join(map(str, OLDEST))} to {'.'.join(map(str, NEWEST))}"
    advice = "pip install 'statecache[vllm]' installs one of those"
    if not OLDEST <= RELEASE <= NEWEST:
        raise ImportError(f"{served}, and this is {vllm.__version__}; {advice}")
    if lack := first_lack("vllm", _NAMES):
        raise ImportError(f"{served}, but {lack[0]} of this {vllm.__version__} lacks {lack[1]}; {advice}")


def skips_loading(request: Any) -> bool:
    return bool(request.skip_reading_external_kv if RELEASE >= (0, 34) else request.skip_reading_prefix_cache)


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table."""

    kind: str  # "full", "window", "chunked", "state", "ring", or else vLLM's own name for it
    page_tokens: int
    specs: dict[str, Any]  # by layer; a pipeline stage may have none
    reach: int = 0  # the tokens of a window or a chunk
    is_cacheable: bool = True


_KINDS = {
    "FullAttention": "full",
    "MLAAttention": "full",
    "SinkFullAttention": "full",
    "SlidingWindow": "window",
    "SlidingWindowMLA": "window",
    "ChunkedLocalAttention": "chunked",
    "Mamba": "state",
    "CircularBuffer": "ring",
}


def cache_group(group: Any) -> CacheGroup:
    # A layer's spec had both its layout and how its pages are managed, until 0.35 parted them.
    if RELEASE >= (0, 35):
        specs, page_tokens, policy = group.kv_cache_specs, group.block_size, group.manager_config.params
        name = group.manager_cls.__name__.removesuffix("Manager")
        is_cacheable = group.prefix_cacheable and getattr(policy, "enable_prefix_caching", True)
    else:
        shared, page_tokens = group.kv_cache_spec, group.kv_cache_spec.block_size
        specs = {
            layer: getattr(shared, "kv_cache_specs", {}).get(layer, shared) for layer in group.layer_names
        }
        # A stage without any of the group's layers gets the specs of the other stages.
        policy = next(iter(getattr(shared, "kv_cache_specs", {}).values()), shared)
        name = type(policy).__name__.removesuffix("Spec")
        is_cacheable = policy.prefix_cacheable and getattr(policy, "mamba_cache_mode", "align") == "align"
    kind = _KINDS.get(name, name)
    reach = policy.attention_chunk_size if kind == "chunked" else 0
    if kind == "window":
        reach = policy.sliding_window - 1 + policy.extra_retained_tokens
    return CacheGroup(kind, page_tokens, specs, reach, is_cacheable)


def announce_steps_early(runner: Any, handle_preemptions: Callable[[Any], None]) -> None:
    """Before 0.36, the V2 runner writes to a step's new pages before it tells connectors of the step."""
    if RELEASE >= (0, 36):
        return
    execute = runner.execute_model

    @functools.wraps(execute)
    def announce_and_execute(scheduler_output: Any, *arguments: Any, **keywords: Any) -> Any:
        metadata = scheduler_output.kv_connector_metadata
        for each in getattr(metadata, "metadata", [metadata]):  # MultiConnector's has one for each connector
            handle_preemptions(each)
        return execute(scheduler_output, *arguments, **keywords)

    runner.execute_model = announce_and_execute


def has_chunks(job: Any) -> bool:
    """For a tier's load, under its manager's lock. From 0.36 the host pool allocates only when asked."""
    return RELEASE < (0, 36) or bool(job.materialize())


def tier_request_context() -> Any:
    if RELEASE >= (0, 35):
        return importlib.import_module("vllm.v1.kv_offload.tiering.base").SecondaryTierRequestContext()
    return importlib.import_module("vllm.v1.kv_offload.base").RequestOffloadingContext()
