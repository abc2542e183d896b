"""Stands in for the CUDA calls of SGLang's HiCache. It is a plug-in, so that every process gets it."""

import functools

import torch


def _nothing(*arguments, **keywords):
    pass


def _to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


def _to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // len(dst_ptrs)
    for number, device in enumerate(src_ptrs):
        host, layer = dst_ptrs[number // layers], number % layers
        host[dst_indices // page_size, layer, dst_indices % page_size] = device[src_indices]


def _unpinned(make):
    return functools.wraps(make)(lambda *arguments, pin_memory=False, **more: make(*arguments, **more))


def install():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.rotary_embedding import base
    from sglang.srt.mem_cache.pool_host import common, mha

    torch.cpu.Event.record = torch.cpu.Event.wait = torch.cpu.Event.synchronize = _nothing
    torch.cpu.Event.query = lambda self: True
    torch.cpu.Stream.wait_event = torch.cpu.Stream.wait_stream = torch.cpu.Stream.synchronize = _nothing
    torch.tensor, torch.zeros, torch.empty = map(
        _unpinned, (torch.tensor, torch.zeros, torch.empty)
    )  # for LoRA
    torch.Tensor.pin_memory = lambda self: self
    common._cuda_host_register = _nothing
    mha.transfer_kv_per_layer_direct_pf_lf = _to_device
    mha.transfer_kv_all_layer_direct_lf_pf = _to_host
    # Ranks then talk through gloo.
    make_group, gpu_only = parallel_state.GroupCoordinator.__init__, ("use_pynccl", "use_custom_allreduce")
    parallel_state.GroupCoordinator.__init__ = lambda *arguments, **more: make_group(
        *arguments, **more | dict.fromkeys(gpu_only, False)
    )
    base._is_cpu = True  # or it imports vLLM's kernel
