"""With the daemon down, slow or killed, generation goes on and is right."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from engine_support import stalled
from models import assert_same, generate, make, plain, text

import statecache
from statecache import _guard
from statecache.transformers import _binder, _request, wrap

PROMPT = text(600, 1)


def restored(model, prompt=PROMPT):
    assert_same(generate(model, prompt), generate(plain(model.config.model_type), prompt))
    assert model.statecache.drain()
    return model.statecache.last.restored_tokens[0]


def before_each_read(monkeypatch, change):
    """`change` gets the options of the adapter's reads, which are otherwise the real ones."""
    read = statecache.Hit.read
    monkeypatch.setattr(
        statecache.Hit, "read", lambda hit, into, **options: read(hit, into, **change(options))
    )


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def test_no_daemon_is_logged_once(tmp_path, caplog):
    model = wrap(make("llama"), statecache.Client(str(tmp_path / "absent.sock")))
    assert [restored(model), restored(model)] == [0, 0]
    assert len([record for record in caplog.records if "absent.sock" in record.getMessage()]) == 1


def test_a_stalled_daemon_is_left_alone_for_a_while(cached, daemon, monkeypatch):
    assert restored(cached("llama")) == 0
    model = cached("llama", timeout=0.5)
    with stalled(daemon):
        assert restored(model) == 0
    assert restored(model) == 0
    now = _guard.time.monotonic
    monkeypatch.setattr(_guard.time, "monotonic", lambda: now() + 60)
    assert restored(model) == 599


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fault_in_the_middle_of_a_read(cached, daemon, monkeypatch, family, fault):
    assert restored(cached(family)) == 0
    model = cached(family, timeout=1)
    read = statecache.Hit.read
    halves = []

    def read_in_halves(hit, into, **options):
        tensors = list(into.items())
        for half in (tensors[:3], tensors[3:]):
            read(hit, dict(half), **options)
            halves.append(half)
            os.kill(pid, fault)
            while state_of(pid) not in "TZ":
                time.sleep(0.01)

    pid = daemon.pid
    monkeypatch.setattr(statecache.Hit, "read", read_in_halves)
    try:
        assert restored(model, [*PROMPT, 2]) == 0
    finally:
        if fault == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
    assert len(halves) == 1


def test_a_damaged_block_is_computed_and_stored_again(cached, tmp_path):
    model = cached("llama")
    assert restored(model) == 0
    block = max((tmp_path / "store").rglob("blocks/*/*"), key=lambda path: path.stat().st_size)
    block.chmod(0o600)
    with block.open("r+b") as file:
        file.write(b"rot" * 100)
    assert [restored(model), restored(model)] == [0, 599]


def test_a_restore_that_is_slower_than_computing_is_skipped(cached, monkeypatch):
    model = cached("llama", always_restore=False, identity={"hook": "passes time"})
    # Prefills seem to take a minute, and reads as long as the test says.
    skew = {"read_s": 0.0, "total_s": 0.0}
    real_clock = _request.time.perf_counter
    monkeypatch.setattr(_request.time, "perf_counter", lambda: real_clock() + skew["total_s"])

    def pass_time(seconds):
        skew["total_s"] += seconds

    before_each_read(monkeypatch, lambda options: pass_time(skew["read_s"]) or options)
    model.register_forward_pre_hook(
        lambda _, args, inputs: pass_time(inputs["input_ids"].numel() / 10), with_kwargs=True
    )
    assert [restored(model), restored(model)] == [0, 599]
    skew["read_s"] = 600
    assert [restored(model), restored(model)] == [599, 0]
    skew["read_s"] = 0
    assert any(restored(model) == 599 for _ in range(10))


def test_a_full_queue_drops_and_counts(cached):
    model = cached("llama", max_queued_bytes=1000)
    assert [restored(model), restored(model)] == [0, 0]
    assert model.statecache.stats().dropped_puts == 4


@pytest.mark.parametrize("family", ["llama", "mamba2"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_state_with_nan_is_not_stored(cached, caplog, family, value):
    faulty = cached(family)
    prefill = _request.Request.prefill

    def prefill_on_a_faulty_device(*args, **kwargs):
        cache, outputs = prefill(*args, **kwargs)
        layer = cache.layers[2]
        (layer.values if family == "llama" else layer.recurrent_states[0])[0, 1, 5, 3] = value
        return cache, outputs

    with mock.patch.object(_request.Request, "prefill", prefill_on_a_faulty_device):
        for _ in range(2):
            generate(faulty, PROMPT[:40])
    assert faulty.statecache.drain()
    assert faulty.statecache.stats().stored_puts == 0
    assert caplog.text.count("NaN") == 1
    assert [restored(cached(family), PROMPT[:length]) for length in (40, 41)] == [0, 40]


def test_stored_state_with_nan_is_not_restored(cached, daemon, caplog):
    model = cached("llama")
    names = [f"layers.{layer}.{part}" for layer in range(4) for part in ("key", "value")]
    tensors = {name: torch.zeros(1, 2, 30, 16) for name in names}
    tensors["layers.3.value"][0, 1, 7, 2] = torch.nan
    daemon.client().put(model.statecache.manifest, PROMPT[:30], tensors)
    assert [restored(model, PROMPT[:40]) for _ in range(2)] == [0, 0]
    assert caplog.text.count("NaN") == 1


def test_refresh_examines_a_model_whose_trial_run_failed(cached):
    with mock.patch.object(_binder, "probe", side_effect=torch.OutOfMemoryError):
        model = cached("llama")
    assert model.statecache.manifest is None
    model.statecache.refresh()
    assert [restored(model), restored(model)] == [0, 599]
