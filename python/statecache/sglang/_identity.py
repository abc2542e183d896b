"""Everything about an engine that changes the state that it computes. SGLang's own keys hold none of it."""

import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import sglang
from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.fields import exec_

from .._digests import digest_of, digest_of_files
from .._engines import refuse
from .._guard import log
from .._model_config import DTYPES, has_length_dependent_rope, quantization_of, settings_of
from .._model_files import Checkpoint, directory_of
from .._quantization import precision_of

_ADVICE = "name the weights with the option weights"
_MODEL_FIELDS = (
    "indexer_kv_cache_dtype inkling2_loop_num_passes inkling2_loop_share_cache kv_cache_dtype model_impl "
    "modelopt_quant qsa_indexer_dtype quantization quantize_and_serve rl_quant_profile training_free_loop"
)
_FEATURE_FIELDS = "enable_decoder_swa_bounded_replay enable_encoder_swa_bounded_replay enable_mis"
_MEDIA_FIELDS = (
    "enable_token_space_processor image_processor_backend mm_process_config trust_mm_content_hashes"
)
_LORA_FIELDS = "experts_shared_outer_loras lora_target_modules"
_DRAFT_FIELDS = (
    "enable_multi_layer_eagle speculative_algorithm speculative_draft_attention_backend "
    "speculative_draft_kv_cache_dtype speculative_draft_sink_size speculative_draft_window_size"
)
# A page's inside is its kernel's affair. So every choice of a kernel counts, but for these.
_IDLE_KERNEL_FIELDS = re.compile("sampling|grammar|autotune|max_states|ckpt_size|checkpoints_level")
_STATE_VARIABLES = re.compile(
    "SGLANG_.*(AITER|DSA|DSV4|FP4|FP8|INDEXER|KVCACHE|KV_CACHE|MAMBA|MLA|QUANT|ROPE"
    "|SIMULATE|SKIP_SOFTMAX|SPARSE|TOPK)"
)


@dataclass(frozen=True)
class Identity:
    fields: dict[str, Any] | None  # what all ranks have in common; None if one can't be sure of its weights
    run: str  # random, and the same on all ranks


def started_ns() -> int:
    """When the scheduler's process began, which is before it read any weights."""
    return int(psutil.Process().create_time() * 1e9)


def checkpoint_of(runner: Any) -> Checkpoint:
    model, loading = runner.model_config, runner.load_config
    load_format = str(getattr(loading.load_format, "value", loading.load_format))
    return Checkpoint(model.model_path, model.revision, loading.download_dir, load_format)


def draft_runners_of(scheduler: Any) -> list[Any]:
    drafts = scheduler.draft_worker
    return [] if drafts is None else [runner for _, runner in drafts.weight_update_runners()]


def _fields(settings: Any, names: str) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names.split()}


def _kernels() -> dict[str, Any]:
    chosen = context.get_exec()
    groups = {"kernel": exec_.ExecKernel, "mamba": exec_.ExecMamba, "dllm": exec_.ExecDllm}
    flags = {
        name: getattr(getattr(chosen, group), name)
        for group, declared in groups.items()
        for name in declared.__struct_fields__
        if not _IDLE_KERNEL_FIELDS.search(name)
    }
    variables = {name: value for name, value in os.environ.items() if _STATE_VARIABLES.match(name)}
    return flags | variables | _fields(chosen.features, _FEATURE_FIELDS)


def _weights_of(runner: Any) -> str | None:
    loading = context.get_model()
    elsewhere = {
        "--weight-cache-mode": loading.weight_cache_mode != "off",
        "--modelopt-checkpoint-restore-path": loading.modelopt_checkpoint_restore_path,
        "--kt-weight-path": context.get_exec().moe.kt_weight_path,
        "--checkpoint-engine-wait-weights-before-ready": loading.checkpoint_engine_wait_weights_before_ready,
    }
    for flag, is_set in elsewhere.items():
        if is_set:
            refuse(f"{flag} by itself", _ADVICE)
    checkpoint = checkpoint_of(runner)
    digest = checkpoint.digest(started_ns(), _ADVICE)
    # SGLang looks a repository's commit up for its config, and again for its weights.
    commit = checkpoint.commit()
    if commit not in ("", getattr(runner.model_config.hf_config, "_commit_hash", None) or commit):
        log.warning(
            "statecache: nothing is stored or restored, because the model got a new commit "
            "while the engine started"
        )
        return None
    return digest


def _media(runner: Any) -> str:
    source = checkpoint_of(runner)
    processors = directory_of(source.name, source.revision, source.download_dir).glob(
        "*processor_config.json"
    )
    return digest_of([_fields(context.get_mm(), _MEDIA_FIELDS), digest_of_files(sorted(processors))])


def _own_fields(scheduler: Any, weights: str | None) -> dict[str, Any] | None:
    runner, drafts = scheduler.tp_worker.model_runner, draft_runners_of(scheduler)
    digests = [weights or _weights_of(each) for each in (runner, *drafts)]
    if None in digests:
        return None
    model = runner.model_config
    settings = settings_of(model.hf_config.to_dict())
    dtype = DTYPES.get(str(model.dtype), str(model.dtype))
    extra = {
        "class": type(runner.model).__name__,
        "config": digest_of([settings, _fields(context.get_model(), _MODEL_FIELDS)]),
        "dtype": dtype,
        "kernels": digest_of([_kernels(), context.get_observability().forward_hooks]),
        "platform": str(runner.device),
    }
    if has_length_dependent_rope(settings):
        extra["context_length"] = str(model.context_len)
    if scales := context.get_model().quantization_param_path:
        extra["kv_scales"] = digest_of_files([Path(scales)])
    if model.is_multimodal:
        extra["media"] = _media(runner)
    if context.get_lora().enable_lora:
        extra["lora"] = digest_of(_fields(context.get_lora(), _LORA_FIELDS))
    if drafts:
        configs = [
            (settings_of(each.model_config.hf_config.to_dict()), each.model_config.quantization)
            for each in drafts
        ]
        extra["draft"] = digest_of([digests[1:], configs, _fields(context.get_spec(), _DRAFT_FIELDS)])
    return {
        "weights": digests[0],
        "engine": f"sglang {sglang.__version__}",
        "precision": precision_of(quantization_of(settings, model.quantization), dtype),
        "extra": extra,
    }


def identity_of(scheduler: Any, weights: str | None) -> Identity:
    """Every rank must call it. `weights` is the user's name for them, if there is one."""
    if scheduler is None:
        if weights is None:
            refuse("a back end outside SGLang's scheduler by itself", _ADVICE)
        fields = {"weights": weights, "engine": f"sglang {sglang.__version__}", "extra": {}}
        return Identity(fields, secrets.token_hex(16))
    own = _own_fields(scheduler, weights)
    # A rank's state depends on the other ranks' weights too, and those may be read on other machines.
    parallel = context.get_parallel()
    ranks: list[Any] = [(own and own["weights"], secrets.token_hex(16))]
    for group in (parallel.tp_group, parallel.pp_group):
        ranks = (
            [rank for each in group.all_gather_object(ranks) for rank in each]
            if group.world_size > 1
            else ranks
        )
    if own is not None and any(digest != own["weights"] for digest, _ in ranks):
        log.warning("statecache: nothing is stored or restored, because the ranks may have different weights")
        own = None
    return Identity(own, ranks[0][1])
