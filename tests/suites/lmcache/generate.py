"""Runs one prompt through vLLM under the LMCache server on a port, and stays until it is killed."""

import json
import signal
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def main(port, tokens, reply):
    engine = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        distributed_executor_backend="mp",  # a worker fails to start in a process that has imported LMCache
        enforce_eager=True,
        dtype="float32",
        max_model_len=2048,
        block_size=32,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.1,
        kv_transfer_config={
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port},
        },
    )
    prompt = {"prompt_token_ids": [100 + index * index % 997 for index in range(tokens)]}
    (result,) = engine.generate(
        prompt, SamplingParams(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
    )
    (output,) = result.outputs
    logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    reply.with_suffix(".part").write_text(
        json.dumps([result.num_cached_tokens, list(output.token_ids), logprobs])
    )
    reply.with_suffix(".part").rename(reply)
    signal.pause()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
