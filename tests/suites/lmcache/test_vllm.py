"""vLLM, `lmcache server` and the daemon, each in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from engine_support import free_port, wait_until
from process import IDENTITY

CHUNK = 128


@contextlib.contextmanager
def running(log, *command):
    environment = os.environ | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )

    def check_alive():
        assert process.poll() is None, log.read_text()[-20000:]

    try:
        yield check_alive
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def generate(daemon, directory):
    """The cached tokens, the new ones and their log-probabilities, from a new server and engine."""
    directory.mkdir()
    port, reply = str(free_port()), directory / "reply.json"
    adapter = {
        "type": "plugin",
        "module_path": "statecache.lmcache.server",
        "class_name": "StatecacheL2Adapter",
        "adapter_params": {"address": daemon.address} | IDENTITY,
    }
    server = ["lmcache", "server", "--host", "127.0.0.1", "--port", port, "--http-host", "127.0.0.1"]
    server += [
        "--http-port",
        str(free_port()),
        "--l1-size-gb",
        "0.25",
        "--no-l1-use-lazy",
        "--eviction-policy",
        "LRU",
    ]
    server += [
        "--supported-transfer-mode",
        "auto",
        "--chunk-size",
        str(CHUNK),
        "--l2-adapter",
        json.dumps(adapter),
    ]
    engine = [sys.executable, Path(__file__).with_name("generate.py"), port, str(3 * CHUNK + 20), reply]
    with (
        running(directory / "lmcache.log", *server) as check_server,
        running(directory / "vllm.log", *engine) as check_engine,
    ):
        wait_until(lambda: check_server() or check_engine() or reply.exists(), 400)
        wait_until(lambda: daemon.admin.stats()["blocks"] == 3)
    return json.loads(reply.read_text())


def test_a_prompt_is_reused_after_a_restart_of_all_three(daemon, tmp_path):
    cached, tokens, logprobs = generate(daemon, tmp_path / "first")
    assert cached == 0
    daemon.stop()
    daemon.start()
    assert generate(daemon, tmp_path / "second") == [3 * CHUNK, tokens, pytest.approx(logprobs, abs=2e-3)]
    totals = daemon.admin.report()["totals"]
    assert (totals["requests"], totals["restored_tokens"]) == (2, 3 * CHUNK)
