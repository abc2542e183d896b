"""A real SGLang server in processes of its own, started as a user would, and small random models for it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests
import torch
from engine_support import Askable, free_port, wait_until
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

PAGE = 16
ON_A_CPU = (
    "--device cpu --host 127.0.0.1 --attention-backend torch_native --disable-overlap-schedule "
    f"--skip-tokenizer-init --grammar-backend none --max-total-tokens 4096 --page-size {PAGE} "
    "--hicache-io-backend direct --hicache-mem-layout page_first_direct --skip-server-warmup --sleep-on-idle "
    "--hicache-storage-prefetch-policy wait_complete --dtype bfloat16 --admin-api-key test"
)


def write_model(directory, seed):
    torch.manual_seed(seed)
    size = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    LlamaForCausalLM(LlamaConfig(**size, **heads, initializer_range=0.1)).save_pretrained(directory)
    return directory


def write_adapter(directory, seed):
    torch.manual_seed(seed)
    directory.mkdir(exist_ok=True)
    tensors = {}
    for projection, outputs in (("q", 128), ("k", 64), ("v", 64)):
        layer = f"base_model.model.model.layers.0.self_attn.{projection}_proj"
        tensors[f"{layer}.lora_A.weight"] = torch.randn(8, 128) / 8
        tensors[f"{layer}.lora_B.weight"] = torch.randn(outputs, 8) / 8
    save_file(tensors, directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return directory


@dataclass
class Reply:
    cached: int  # tokens, from the storage back end
    tokens: list
    logprobs: list
    all_cached: int  # from SGLang's own caches too

    def assert_like(self, other, tolerance=0.03):
        assert self.tokens == other.tokens
        assert self.logprobs == pytest.approx(other.logprobs, abs=tolerance)


class Server(Askable):
    def __init__(self, daemon, model, log, *flags, options=()):
        options = [f"address={daemon.address}", "lookup_timeout=5", f"prefetch_threshold={PAGE}", *options]
        ours = subprocess.check_output([sys.executable, "-m", "statecache.sglang", *options], text=True)
        port = free_port()
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model)]
        command += [*ours.split(), *ON_A_CPU.split(), "--port", str(port), *map(str, flags)]
        self.daemon, self.log, self._url = daemon, log, f"http://127.0.0.1:{port}"
        self._http = requests.Session()
        self._http.trust_env = False
        self._http.headers["Authorization"] = "Bearer test"
        ranks = int(flags[flags.index("--tp-size") + 1]) if "--tp-size" in flags else 1
        cores = "|".join([",".join(map(str, os.sched_getaffinity(0)))] * ranks)
        path = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{Path(__file__).parent / 'plugin'}"}
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                env=os.environ | path | {"OMP_NUM_THREADS": "1", "SGLANG_CPU_OMP_THREADS_BIND": cores},
                start_new_session=True,
            )

    def __enter__(self):
        try:
            wait_until(self._is_up, 400)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _is_up(self):
        if self._process.poll() is not None:
            raise RuntimeError(self.log.read_text()[-8000:])
        with contextlib.suppress(requests.ConnectionError):
            return self._http.get(f"{self._url}/model_info", timeout=60).ok

    def post(self, path, **body):
        response = self._http.post(self._url + path, json=body, timeout=120)
        assert response.ok, response.text + self.log.read_text()[-6000:]
        return response

    def ask(self, prompt, **fields):
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        reply = self.post(
            "/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True, **fields
        )
        meta = reply.json()["meta_info"]
        logprobs, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
        from_storage = (meta.get("cached_tokens_details") or {}).get("storage", 0)
        return Reply(from_storage, [*tokens], [*logprobs], meta["cached_tokens"])

    def forget(self):
        """Empties SGLang's own caches, which it does only once its writes to the back end have ended."""
        wait_until(lambda: self._http.post(f"{self._url}/flush_cache", timeout=60).ok)
