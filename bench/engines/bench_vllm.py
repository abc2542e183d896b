"""vLLM with the connector, and with LMCache's disk back end, each beside vLLM alone."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import misses_and_hits
from loopback import free_port

import statecache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTUP_S = 600


@contextlib.contextmanager
def running(log: Path, *command: object) -> Iterator[subprocess.Popen[bytes]]:
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Engine:
    def __init__(self, stack: contextlib.ExitStack, log: Path, connector: dict[str, Any] | None) -> None:
        self._port, self._log = free_port(), log
        flags = f"--model {MODEL} --host 127.0.0.1 --port {self._port} --enable-prompt-tokens-details"
        flags += " --enforce-eager --dtype bfloat16 --max-model-len 4096"
        flags += " --kv-cache-memory-bytes 256M --gpu-memory-utilization 0.1"
        transfer = (
            ["--kv-transfer-config", json.dumps(connector | {"kv_role": "kv_both"})] if connector else []
        )
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags.split(), *transfer]
        self._process = stack.enter_context(running(log, *command))

    def _post(self, path: str, body: object) -> Any:
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)

    def ask(self, prompt: list[int], reply_tokens: int) -> tuple[float, int]:
        body = {"prompt": prompt, "max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}
        started = time.perf_counter()
        with self._post(
            "/v1/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
        ) as reply:
            events = [(time.perf_counter(), line[6:]) for line in reply if line.startswith(b"data: {")]
        details = json.loads(events[-1][1])["usage"].get("prompt_tokens_details") or {}
        return events[0][0] - started, details.get("cached_tokens", 0)

    def settle(self) -> None:
        """Also empties vLLM's own cache, which it refuses to do while a save holds a page."""
        deadline = time.monotonic() + STARTUP_S
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.5)  # for LMCache, which writes to its disk later
            with contextlib.suppress(OSError), self._post("/reset_prefix_cache", {}) as reply:
                if json.load(reply)["success"]:
                    return
        raise RuntimeError(f"vLLM doesn't answer:\n{self._log.read_text()[-5000:]}")


def start_lmcache(stack: contextlib.ExitStack, directory: Path) -> dict[str, Any]:
    """Its memory tier only buffers, so that hits come from files in the page cache, as ours do."""
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {free_port()} --l1-size-gb 1"
    flags += (
        " --no-l1-use-lazy --eviction-policy LRU --supported-transfer-mode auto --l2-store-policy skip_l1"
    )
    disk = json.dumps({"type": "fs", "base_path": str(directory / "lmcache")})
    stack.enter_context(
        running(directory / "lmcache.log", "lmcache", "server", *flags.split(), "--l2-adapter", disk)
    )
    address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    return {"kv_connector": "LMCacheMPConnector", "kv_connector_extra_config": address}


def measure(only: str | None) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        daemon = stack.enter_context(statecache.Daemon(directory / "store", capacity="4G"))
        ours = {
            "kv_connector": "StatecacheConnector",
            "kv_connector_module_path": "statecache.vllm",
            "kv_connector_extra_config": {"address": daemon.address},
        }
        connectors = {"alone": None, "statecache": ours, "LMCache": start_lmcache(stack, directory)}
        engines = {name: Engine(stack, directory / f"{name}.out", each) for name, each in connectors.items()}
        prompts = misses_and_hits.Prompts()
        for engine in engines.values():
            engine.settle()
            engine.ask(prompts.new(misses_and_hits.MISS_TOKENS), 2)  # warms up
        print(f"vLLM with {MODEL} in bf16")
        ratios: dict[str, float] = {}
        for name, prefix in (("statecache", ""), ("LMCache", "lmcache_")):
            measured = misses_and_hits.first_tokens(
                name, engines["alone"], engines[name], prompts, misses_and_hits.PREFIX_TOKENS
            )
            ratios |= {prefix + key: ratio for key, ratio in measured.items()}
    return ratios


if __name__ == "__main__":
    misses_and_hits.main(measure, "vllm_")
