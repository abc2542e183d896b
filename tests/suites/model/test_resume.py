"""One process stores a model's state, the daemon is killed and restarted, and another process resumes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

HERE = Path(__file__).parent
PROGRAMS = HERE.parents[2] / "build/release/bin"
MODEL = "distilbert/distilgpt2"
TEXT = Path("/usr/share/common-licenses/Apache-2.0")  # part of every Debian and Ubuntu system

# With 256 tokens a block, each of these lies inside one.
PROMPT_TOKENS = 950
SHARED_TOKENS = 701
CHECKPOINT_TOKENS = 613
OWN_TOKENS = 40


class Deployment:
    """A daemon on a directory of its own, and the processes that use it."""

    def __init__(self, directory):
        self.directory = directory
        self.daemon = None
        self.environment = {key: value for key, value in os.environ.items() if "STATECACHE_" not in key} | {
            "STATECACHE_ADDRESS": str(directory / "data.sock"),
            "STATECACHE_ADMIN_SOCKET": str(directory / "admin.sock"),
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }

    def run(self, *line, timeout=30):
        return subprocess.run(line, env=self.environment, capture_output=True, text=True, timeout=timeout)

    def start(self):
        flags = [
            f"--data-dir={self.directory}/store",
            f"--socket={self.directory}/data.sock",
            f"--admin-socket={self.directory}/admin.sock",
        ]
        log = self.directory / "daemon.log"
        with log.open("a") as output:
            self.daemon = subprocess.Popen([PROGRAMS / "statecached", *flags], stdout=output, stderr=output)
        deadline = time.monotonic() + 60
        while self.run(PROGRAMS / "statecache", "status").returncode != 0:
            assert self.daemon.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)

    def kill(self):
        self.daemon.kill()
        return self.daemon.wait()

    def stats(self):
        return json.loads(self.run(PROGRAMS / "statecache", "stats", "--json").stdout)

    def engine(self, action, model, **job):
        job["cli"] = str(PROGRAMS / "statecache")
        (self.directory / f"{action}-job.json").write_text(json.dumps(job))
        run = self.run(sys.executable, HERE / "engine.py", action, model, self.directory, timeout=900)
        assert run.returncode == 0, run.stderr
        return json.loads((self.directory / f"{action}-result.json").read_text())


@pytest.fixture(scope="module")
def prompts():
    """Two prompts that part ways after SHARED_TOKENS."""
    tokens = Tokenizer.from_pretrained(MODEL).encode(" ".join(TEXT.read_text().split())).ids
    first = tokens[:PROMPT_TOKENS]
    second = tokens[:SHARED_TOKENS] + tokens[1200 : 1200 + OWN_TOKENS]
    assert (len(first), len(second)) == (PROMPT_TOKENS, SHARED_TOKENS + OWN_TOKENS)
    assert first[SHARED_TOKENS] != second[SHARED_TOKENS]
    return first, second


def store_kill_and_resume(prompts, model, lengths, cache_types):
    # Not pytest's tmp_path, which can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="statecache-") as directory:
        deployment = Deployment(Path(directory))
        try:
            deployment.start()
            puts = deployment.engine(
                "store", model, prompt=prompts[0], lengths=lengths, cache_types=cache_types
            )
            assert deployment.kill() == -signal.SIGKILL
            deployment.start()
            resumed = deployment.engine("resume", model, prompt=prompts[1], cache_types=cache_types)
            files = {path.stem: load_file(path) for path in Path(directory).glob("*.safetensors")}
            return SimpleNamespace(puts=puts, resumed=resumed, files=files, stats=deployment.stats())
        finally:
            if deployment.daemon is not None:
                deployment.kill()


@pytest.fixture(scope="module")
def dense(prompts):
    return store_kill_and_resume(prompts, MODEL, [PROMPT_TOKENS], ["exact", "q8_0"])


@pytest.fixture(scope="module")
def hybrid(prompts):
    return store_kill_and_resume(prompts, "hybrid", [CHECKPOINT_TOKENS, PROMPT_TOKENS], ["exact"])


def assert_same_bits(restored, expected):
    assert restored.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (restored[name].dtype, restored[name].shape) == (tensor.dtype, tensor.shape), name
        assert tensor.any(), name
        same = restored[name].tobytes() == tensor.tobytes()  # keeps pytest from printing the difference
        assert same, name


def assert_same_answer(resumed):
    exact = resumed["exact"]
    assert exact["continuation"] == resumed["continuation"]
    assert len(set(exact["continuation"])) > 5
    assert exact["divergence"] < 1e-7
    assert exact["control_divergence"] > 1e-2


@pytest.mark.parametrize("cache_type", ["exact", "q8_0"])
def test_dense_hit_is_exactly_the_shared_prefix(dense, cache_type):
    assert dense.puts[cache_type]["tokens"] == PROMPT_TOKENS
    assert dense.resumed[cache_type]["hit"]["tokens"] == SHARED_TOKENS
    assert dense.resumed[cache_type]["computed_tokens"] == OWN_TOKENS


def test_dense_exact_restores_the_same_bits(dense):
    computed = dense.files[f"computed-{PROMPT_TOKENS}"]
    assert len(computed) == 12
    prefix = {name: tensor[:, :, :SHARED_TOKENS] for name, tensor in computed.items()}
    assert_same_bits(dense.files["restored-exact"], prefix)


def test_dense_exact_continues_as_without_the_cache(dense):
    assert_same_answer(dense.resumed)


def test_dense_q8_0_is_small_and_close(dense):
    f32_bytes = sum(tensor.nbytes for tensor in dense.files[f"computed-{PROMPT_TOKENS}"].values())
    # What the restarted daemon holds, less the exact copy.
    stored_bytes = dense.stats["stored_bytes"] - f32_bytes
    divergence = dense.resumed["q8_0"]["divergence"]
    print(f"\nq8_0 takes {stored_bytes / f32_bytes:.2%} of the f32 bytes")
    print(f"q8_0 next-token KL divergence: {divergence:.2e} nats")
    assert stored_bytes == dense.puts["q8_0"]["stored_bytes"]
    assert stored_bytes <= 0.27 * f32_bytes
    assert 0 < divergence < 1e-2


def test_hybrid_hit_is_the_checkpoint_within_the_shared_prefix(hybrid):
    assert hybrid.puts["exact"]["reused_tokens"] == CHECKPOINT_TOKENS
    hit = hybrid.resumed["exact"]["hit"]
    assert (hit["tokens"], hit["matched_tokens"]) == (CHECKPOINT_TOKENS, SHARED_TOKENS)
    assert hit["reason"] == "no_checkpoint"
    assert hybrid.resumed["exact"]["computed_tokens"] == SHARED_TOKENS - CHECKPOINT_TOKENS + OWN_TOKENS


def test_hybrid_restores_the_same_bits(hybrid):
    computed = hybrid.files[f"computed-{CHECKPOINT_TOKENS}"]
    assert {name.rpartition(".")[2] for name in computed} == {"key", "value", "conv", "recurrent"}
    assert_same_bits(hybrid.files["restored-exact"], computed)


def test_hybrid_continues_as_without_the_cache(hybrid):
    assert_same_answer(hybrid.resumed)
