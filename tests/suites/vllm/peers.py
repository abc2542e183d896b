"""Stand-ins for what needs a GPU or another machine. vLLM loads them by name."""

import ctypes

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.decode_bench_connector import DecodeBenchConnector
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class PrefillNode(DecodeBenchConnector):
    """Serves only the requests with one salt."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if request.cache_salt != "from the other node":
            return 0, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)


class _HostCopies(OffloadingWorker):
    """Copies between the paged cache and the host pool, where vLLM would use the GPU."""

    def __init__(self, spec, caches):
        self._spec, self._caches, self._ended = spec, caches, []

    def _pages(self, pages):
        """For each page, the address and size of each layer's part."""
        if hasattr(pages, "ptrs"):
            start = 0
            for blocks, layers in zip(pages.group_block_counts, pages.group_data_ref_counts, strict=True):
                run = np.stack([pages.ptrs, pages.sizes], axis=1)[start : (start := start + blocks * layers)]
                yield from run.reshape(layers, blocks, 2).swapaxes(0, 1).astype(np.uint64).tolist()
            return
        groups = np.repeat(range(len(pages.group_sizes)), pages.group_sizes)
        for group, page in zip(groups, pages.block_ids, strict=True):
            layers = self._caches.group_data_refs[group]
            yield [
                (self._caches.tensors[x.tensor_idx].tensor[page].data_ptr(), x.page_size_bytes)
                for x in layers
            ]

    def _copy(self, job_id, pages, chunks, move):
        pool = np.asarray(self._spec.manager_here.primary_tier.get_kv_memoryview())
        for parts, chunk in zip(self._pages(pages), chunks.chunk_ids, strict=True):
            host = pool[chunk].ctypes.data
            for address, size in parts:
                move(host, address, size)
                host += size
        self._ended.append(TransferResult(job_id, True, 1, 1.0))
        return True

    def submit_store(self, job_id, pages, chunks):
        return self._copy(job_id, pages, chunks, ctypes.memmove)

    def submit_load(self, job_id, chunks, pages, **_):
        return self._copy(job_id, pages, chunks, lambda host, page, size: ctypes.memmove(page, host, size))

    def get_finished(self):
        ended, self._ended = self._ended, []
        return ended

    def wait(self, job_ids):
        pass

    make_compute_wait = wait


class TieringOnHost(TieringOffloadingSpec):
    """For an engine whose scheduler and worker share a process."""

    manager_here = None

    def get_manager(self):
        TieringOnHost.manager_here = super().get_manager()
        return self.manager_here

    def get_worker(self, kv_caches):
        return _HostCopies(self, kv_caches)
