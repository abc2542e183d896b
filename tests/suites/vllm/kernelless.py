"""A worker for models whose kernels need a GPU. vLLM loads it by name, in the test's own process.

vLLM builds the real model, and groups, allocates and schedules its cache as ever. In place of a forward pass,
this fills each page with bytes that follow from the layer and the tokens so far. Before that, it checks every
page that vLLM says the step may read.
"""

import contextlib
import zlib
from unittest import mock

import numpy as np
import torch
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

from statecache.vllm._releases import RELEASE, cache_group

_NULL_PAGE = 0
_CHECKED_EVERY = 32  # tokens of a reply, to save time


def reply_token(position):
    return 10 + position % 100


def _contents(name, spec, page, tokens):
    """Any bytes, but no NaN where the format has floats."""
    numbers = np.random.default_rng([zlib.crc32(name.encode()), zlib.crc32(tokens.tobytes())])
    contents = torch.from_numpy(numbers.integers(256, size=page.shape, dtype=np.uint8))
    is_indexer = getattr(spec, "dtype", None) == torch.uint8 and not spec.cache_dtype_str
    return contents if is_indexer else contents & 0xBF


class Worker(CPUWorker):
    scheduler = None  # the test's to set, for its block tables

    def spoil(self, name, page):
        """Gets each page that was written, for a test to replace."""

    def load_model(self, **options):
        init_workspace_manager(self.device)
        backend = f"{FlashMLASparseBackend.__module__}.{FlashMLASparseBackend.__name__}"
        # That module can be imported only once vLLM has loaded its model's class.
        is_qwen = "qwen" in self.model_config.hf_config.model_type
        has_flash = "vllm.models.qwen4_exp.nvidia.qsa.is_flash_attn_varlen_func_available"
        with (
            mock.patch.object(type(current_platform), "get_attn_backend_cls", return_value=backend),
            mock.patch("torch.accelerator.current_device_index", return_value=0),
            mock.patch(has_flash, return_value=True, create=True) if is_qwen else contextlib.nullcontext(),
        ):
            super().load_model(**options)

    def initialize_from_config(self, kv_cache_config):
        config, self._ends = self.vllm_config, {}
        self.model_runner.kv_cache_config = kv_cache_config
        self.groups = [cache_group(group).specs for group in kv_cache_config.kv_cache_groups]
        ensure_kv_transfer_initialized(config, kv_cache_config)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(kv_cache_config, self.device, layout)
        for name, cache in self.caches.items():
            config.compilation_config.static_forward_context[name].bind_kv_cache(cache)
        arguments = (kv_cache_config, self.caches, None) if RELEASE >= (0, 36) else (self.caches,)
        self.connector = ActiveKVConnector(config, *arguments)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def overwrite_cache(self):
        for cache in self.caches.values():
            cache.view(torch.uint8).fill_(0x15)

    def execute_model(self, step):
        if RELEASE >= (0, 36):
            self.connector.handle_preemptions(step)
        if not step.total_num_scheduled_tokens:
            return self.connector.no_forward(step)
        self.connector.pre_forward(step)
        running = step.scheduled_cached_reqs
        starts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        sampled = [self._compute(step, key, start) for key, start in starts.items()]
        self.connector.finish_forward()
        tokens = np.array([each or [0] for each in sampled])
        indexes = {"req_id_to_index": {key: index for index, key in enumerate(starts)}}
        indexes = {name: each for name, each in indexes.items() if name in ModelRunnerOutput.__annotations__}
        self._output = ModelRunnerOutput(
            req_ids=list(starts),
            sampled_token_ids=sampled,
            logprobs=LogprobsLists(tokens, np.zeros(tokens.shape), np.ones(len(tokens), int)),
            kv_connector_output=self.connector.post_forward(step.finished_req_ids),
            **indexes,
        )
        return None

    def sample_tokens(self, grammar_output):
        return self._output

    def _compute(self, step, request_id, start):
        request, end = self.scheduler.requests[request_id], start + step.num_scheduled_tokens[request_id]
        is_first = self._ends.get(request_id) != start  # since it arrived or was preempted
        checkpoints = getattr(step, "mamba_prefill_checkpoints", None) or {}
        reply = map(reply_token, range(request.num_prompt_tokens, end))
        tokens = np.array([*request.prompt_token_ids, *reply])
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        for group, (manager, specs) in enumerate(zip(managers, self.groups, strict=True)):
            table, size = [block.block_id for block in manager.req_to_blocks[request_id]], manager.block_size
            if "Circular" in type(manager).__name__:
                # A kernel reads the ring only for the tokens of a row that isn't whole yet.
                read = [(table[0], start)] if start % self._pooled_tokens() else []
                written = [(table[0], end)]
            else:
                first = max(manager.get_num_skipped_tokens(start), 0) // size
                # After a hit on a whole prompt, vLLM computes its last token again.
                known = start + (start + 1 == request.num_prompt_tokens and is_first)
                known = known if known % size == 0 else start
                read = [(table[i], min((i + 1) * size, known)) for i in range(first, -(-start // size))]
                written = [
                    (table[i], min((i + 1) * size, end)) for i in range(start // size, -(-end // size))
                ]
            if checkpoint := checkpoints.get(group, {}).get(request_id):
                written.append((checkpoint[1], start + checkpoint[0]))
            for name, spec in specs.items():
                pages = self.caches[name].view(torch.uint8)
                for block, length in read if is_first or start % _CHECKED_EVERY == 0 else ():
                    is_right = torch.equal(pages[block], _contents(name, spec, pages[block], tokens[:length]))
                    assert is_right, f"a step from {start} reads wrong bytes in {name}, up to token {length}"
                for block, length in written:
                    if block != _NULL_PAGE:
                        pages[block] = _contents(name, spec, pages[block], tokens[:length])
                        self.spoil(name, pages[block])
        self._ends[request_id] = end
        return [reply_token(end)] if end >= request.num_tokens else []

    def _pooled_tokens(self):
        return max(spec.tokens_per_state for specs in self.groups for spec in specs.values())
