import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest

import statecache as sc

SHAPE = ["batch", 2, "prefix_tokens", 32]


def manifest_of(dtype="f32", names=("k",), more=(), **fields):
    tensors = [{"name": name, "role": "key", "dtype": dtype, "shape": SHAPE} for name in names]
    return sc.Manifest({"version": 1, "identity": {"weights": "w"}, "tensors": [*tensors, *more], **fields})


DENSE = manifest_of()
PAIR = manifest_of(names=("k", "v"))
HYBRID = manifest_of(more=[{"name": "s", "role": "state", "dtype": "f32", "shape": [4]}])


def rows(tokens, seed=0):
    return np.random.default_rng(seed).standard_normal((1, 2, tokens, 32), np.float32)


def restore(client, prompt, manifest=DENSE, name="k"):
    with client.lookup(manifest, prompt) as hit:
        buffer = np.empty(manifest.shape(name, hit.tokens), np.float32)
        hit.read({name: buffer})
        return buffer


@contextlib.contextmanager
def fails(code, match=None):
    with pytest.raises(sc.Error, match=match) as caught:
        yield
    assert caught.value.code == code
    assert isinstance(caught.value, ValueError) == (code == "invalid_argument")


def invalid(match=None):
    return fails("invalid_argument", match)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def frozen(daemon):
    process = psutil.Process(daemon.pid)
    process.suspend()
    tasks = Path(f"/proc/{daemon.pid}/task")
    wait_for(lambda: all("(stopped)" in (task / "status").read_text() for task in tasks.iterdir()))
    try:
        yield process
    finally:
        process.resume()


def in_child(body):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        try:
            body()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def run_script(code, *arguments):
    command = [sys.executable, "-c", "import os, sys\nfrom support import *\n" + textwrap.dedent(code)]
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=120,
    )
