"""A real vLLM server in a process of its own, started as a user would."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from engine_support import Askable, free_port, wait_until

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = 32
STARTUP_S = 400
# On a busy machine, the default or a pause of Python's garbage collector could turn a hit into a miss.
PATIENT = {"lookup_timeout": 10}
ENVIRONMENT = {
    "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{Path(__file__).parent}",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_SERVER_DEV_MODE": "1",
}


def connector_config(daemon, **options):
    return {
        "kv_connector": "StatecacheConnector",
        "kv_connector_module_path": "statecache.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"address": daemon.address} | PATIENT | options,
    }


@dataclass
class Reply:
    cached: int
    tokens: list
    logprobs: list

    def assert_like(self, other, tolerance=2e-3):
        assert self.tokens == other.tokens
        assert self.logprobs == pytest.approx(other.logprobs, abs=tolerance)


class Engine(Askable):
    def __init__(self, daemon, model, log, *flags, **options):
        port = free_port()
        connector = connector_config(daemon, **options)
        # What `vllm serve` runs. That command looks for a distribution named vllm, which the CPU build isn't.
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
        command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "model"]
        command += ["--kv-transfer-config", json.dumps(connector), "--enable-prompt-tokens-details"]
        command += [
            "--enforce-eager",
            "--dtype",
            "float32",
            "--max-model-len",
            "2048",
            "--block-size",
            str(PAGE),
        ]
        command += ["--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.1", *flags]
        self.daemon = daemon
        self.log = log
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                env=os.environ | ENVIRONMENT,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            wait_until(self._is_up, STARTUP_S)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            os.killpg(self._process.pid, signal.SIGKILL)
        except ProcessLookupError:
            return
        self._process.wait()

    def _is_up(self):
        if self._process.poll() is not None:
            raise RuntimeError(self.log.read_text()[-20000:])
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    def ask(self, prompt, max_tokens=6, **fields):
        body = {"model": "model", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 1}
        body |= {"ignore_eos": True, "return_token_ids": True} | fields
        response = self.http.post("/v1/completions", json=body)
        assert response.is_success, response.text + self.log.read_text()[-6000:]
        usage, (choice,) = response.json()["usage"], response.json()["choices"]
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return Reply(cached, choice["token_ids"], (choice["logprobs"] or {}).get("token_logprobs"))

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text + self.log.read_text()[-6000:]
        return response

    def call_workers(self, method, *arguments):
        self.post("/collective_rpc", method=method, args=[*map(str, arguments)])

    def forget(self):
        """Empties vLLM's own cache. That waits for the saves, and fails while a request has a page."""
        wait_until(lambda: self.http.post("/reset_prefix_cache").json()["success"])
