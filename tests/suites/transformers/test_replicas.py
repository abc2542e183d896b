"""State that another process computed, after a kill of the daemon."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import FAMILIES, REAL, assert_same, generate, make, text, watching

import statecache
from statecache.transformers import wrap


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replica")
    with statecache.Daemon(directory / "store") as daemon:
        script = Path(__file__).with_name("replica.py")
        environment = os.environ | {"XDG_CACHE_HOME": str(directory)}
        subprocess.run([sys.executable, script, daemon.address, directory], check=True, env=environment)
        os.kill(daemon.pid, signal.SIGKILL)
    with statecache.Daemon(directory / "store") as daemon:
        yield daemon, torch.load(directory / "results.pt")


@pytest.mark.parametrize("family", [*FAMILIES, REAL])
def test_the_next_turn_restores_bit_for_bit(stored, family):
    daemon, results = stored
    first_turn, state = results[family]
    prompt = first_turn + text(20, 2)
    model = make(family)
    expected = generate(model, prompt)

    wrap(model, daemon.client(), always_restore=True, timeout=60)
    with watching() as seen:
        assert_same(generate(model, prompt), expected)

    # The reply's last token was never fed.
    assert model.statecache.last.restored_tokens == (307,)
    assert seen["fed"][:21] == [1] * 21 if family == "jamba" else seen["fed"][0] == 21
    assert seen["cache"].keys() == state.keys()
    for name, tensor in state.items():
        assert seen["cache"][name].numpy().tobytes() == tensor.numpy().tobytes(), name


def test_the_real_model_finds_a_restore_worth_its_time(stored):
    daemon, results = stored
    model = wrap(make(REAL), daemon.client(), timeout=60)
    generate(model, results[REAL][0][:290] + text(5, 3), max_new_tokens=1)
    assert model.statecache.last.restored_tokens == (290,)
