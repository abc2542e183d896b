"""Order, bounds and failures, on streams that do their work as late as a GPU may."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support import assert_same_bits, manifest_of, rows, store

import statecache
from statecache import TensorView
from statecache.gpu import Transfers, _rates, _transfers

TOKENS = 200
PROMPT = list(range(TOKENS))
BUFFER_BYTES = 8192


class LateStream:
    """Runs nothing until something waits for it."""

    lock = threading.RLock()

    def __init__(self, device):
        self.queued, self.done = [], 0

    def run(self, work):
        self.queued.append(work)

    def record(self):
        return LateEvent(self, len(self.queued))

    def wait(self, event):
        if event:
            self.queued.append(event.synchronize)

    def synchronize(self):
        self.record().synchronize()


class LateEvent:
    def __init__(self, stream, position):
        self.stream, self.position = stream, position

    def synchronize(self):
        with LateStream.lock, torch.inference_mode():
            while self.stream.done < self.position:
                self.stream.done += 1
                self.stream.queued[self.stream.done - 1]()


@pytest.fixture
def transfers(monkeypatch):
    monkeypatch.setattr(_transfers, "Stream", LateStream)
    return Transfers("cpu", threads=2, buffer_bytes=BUFFER_BYTES)


def is_quiet(transfers):
    return all(stream.done == len(stream.queued) for stream in (transfers._copies, transfers._compute))


def layers(count=4):
    state = {"name": "state", "role": "state", "dtype": "f32", "shape": [3000]}  # larger than a buffer
    return manifest_of(rows("layers.{layer}", layers=count), state, block_tokens=16)


def blank(state, device="cpu"):
    return {name: torch.zeros_like(tensor, device=device) for name, tensor in state.items()}


def test_each_tensor_is_ready_at_its_event_and_the_first_before_the_last_is_read(transfers, client):
    manifest = layers()
    state = store(client, manifest, TOKENS)
    cache, seen = blank(state), []

    def on_tensor(name, event):
        event.synchronize()
        assert_same_bits(cache[name], state[name])
        seen.append((name, bool(cache["layers.3"].any())))

    with client.lookup(manifest, PROMPT) as hit:
        transfers.restore(hit, cache, on_tensor=on_tensor)
    assert seen == [(name, name in ("layers.3", "state")) for name in state]


def test_no_buffer_is_reused_early_and_the_ring_is_bounded(transfers, client):
    manifest = layers(12)
    state = store(client, manifest, TOKENS)
    with client.lookup(manifest, PROMPT) as hit:
        for _ in range(2):
            cache = blank(state)
            transfers.restore(hit, cache)
            assert is_quiet(transfers)
            for name in state:
                assert_same_bits(cache[name], state[name], name)
    assert transfers.pinned_bytes == 4 * BUFFER_BYTES < state["layers.0"].nbytes * 2


def test_a_restore_and_a_save_come_after_the_engines_work(transfers, client):
    manifest, engine = layers(1), LateStream("cpu")
    state = store(client, manifest, TOKENS)
    cache, saved = blank(state), []
    engine.run(lambda: cache["layers.0"].fill_(7))
    with client.lookup(manifest, PROMPT) as hit:
        transfers.restore(hit, cache, after=engine.record())
    engine.synchronize()
    assert_same_bits(cache["layers.0"], state["layers.0"])
    engine.run(lambda: cache["state"].fill_(7))
    transfers.save(
        manifest,
        {"state": cache["state"]},
        lambda views: saved.append(views["state"].array.clone()),
        after=engine.record(),
    )
    assert saved[0].eq(7).all()


@pytest.mark.parametrize(("tokens", "writes_before"), [(100, 0), (TOKENS * 4, 18)])
def test_the_pages_are_free_once_they_are_on_the_host(transfers, client, tokens, writes_before):
    manifest = manifest_of(rows("k"))
    state, writes, copied_at = {"k": torch.randn(2, tokens, 32).half()}, [], []
    cache = {"k": state["k"].clone()}

    def on_copied():
        cache["k"].zero_()
        copied_at.append(len(writes))

    with client.begin_put(manifest, list(range(tokens))) as put:
        assert transfers.save(
            manifest, cache, lambda views: writes.append(put.write(views)), on_copied=on_copied
        )
        put.commit()
    assert copied_at == [max(len(writes) - 4, 0)] == [writes_before]
    with client.lookup(manifest, list(range(tokens))) as hit:
        hit.read(cache)
    assert_same_bits(cache["k"], state["k"])


@pytest.mark.parametrize("name", ["layers.2", "state"])
def test_faulty_rows_end_a_save_before_they_are_written(transfers, name):
    manifest, written = layers(), []
    cache = {spec.name: torch.zeros(manifest.shape(spec.name, TOKENS)) for spec in manifest.tensors}
    cache[name].view(-1)[-1] = torch.nan

    def write(views):
        written.extend(view.array.isnan().any() for view in views.values())

    assert not transfers.save(manifest, cache, write, is_faulty=lambda _, rows: [rows.isnan().any()])
    assert written
    assert not any(written)
    assert is_quiet(transfers)


@pytest.mark.parametrize("fault", ["damaged", "deadline_exceeded", "unavailable", "callback"])
def test_a_failed_restore_leaves_nothing_running(transfers, daemon, fault):
    manifest, client = layers(8), daemon.client()
    state = store(client, manifest, TOKENS)
    cache = blank(state)

    def on_tensor(name, event):
        if name != "layers.1":
            return
        if fault == "callback":
            raise statecache.Error("stop", statecache.ErrorCode.BUSY)
        if fault == "damaged":
            for path in daemon.directory.glob("blocks/*/*"):
                path.write_bytes(bytes(path.stat().st_size))
        else:
            os.kill(daemon.pid, signal.SIGKILL if fault == "unavailable" else signal.SIGSTOP)
            os.waitid(os.P_PID, daemon.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)  # till then it answers

    try:
        with client.lookup(manifest, PROMPT) as hit, pytest.raises(statecache.Error) as raised:
            transfers.restore(
                hit, cache, on_tensor=on_tensor, timeout=3 if fault == "deadline_exceeded" else 60
            )
    finally:
        if fault == "deadline_exceeded":
            os.kill(daemon.pid, signal.SIGCONT)
    assert raised.value.code in {"callback": ["busy"], "damaged": ["damaged", "lease_gone"]}.get(
        fault, [fault]
    )
    assert is_quiet(transfers)
    assert not cache["layers.7"].any()

    daemon.stop()
    daemon.start()
    manifest = layers(2)
    state = store(client, manifest, TOKENS)
    with client.lookup(manifest, PROMPT) as hit:
        transfers.restore(hit, cache := blank(state))
    assert_same_bits(cache["layers.1"], state["layers.1"])


def test_threads_take_turns(device, client):
    transfers, manifests = Transfers(device, buffer_bytes=BUFFER_BYTES), [layers() for _ in range(4)]
    states, failures = [store(client, manifest, TOKENS) for manifest in manifests], []

    def restore(manifest, state):
        with client.lookup(manifest, PROMPT) as hit:
            transfers.restore(hit, cache := blank(state, device))
        failures.append(sum(not torch.equal(cache[name].cpu(), state[name]) for name in state))

    threads = [threading.Thread(target=restore, args=pair) for pair in zip(manifests, states, strict=True)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert failures == [0] * 4


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("view", "named"),
    [
        (half(2, 199, 32), "rows 0 to 199, and the read gives 0 to 200"),
        (TensorView(half(2, 200, 32), first_row=1), "rows 1 to 201"),
        (half(2, 200, 31), r"a row has the shape \(2, 31\)"),
        (half(200, 64), "the manifest 3 axes"),
        (torch.zeros(2, 200, 32, dtype=torch.int32), "its dtype is i32"),
        (half(2, 200, 32).numpy(), "isn't a torch tensor on cpu"),
        (TensorView(half(2, 2, 100, 32), pages=[0, 2]), "lists page 2"),
        (TensorView(half(2, 2, 100, 32), pages=[1, 1]), "a page twice"),
        (TensorView(half(2, 2, 100, 32), pages=[0, -1]), "pages"),
        (TensorView(half(2, 2, 100, 32), pages=[0, 1], rows=150), "rows 0 to 150"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_view_that_would_lead_a_kernel_astray_is_refused(client, view, named):
    manifest = manifest_of(rows("k"))
    store(client, manifest, TOKENS)
    with client.lookup(manifest, PROMPT) as hit, pytest.raises(ValueError, match=named):
        Transfers("cpu").restore(hit, {"k": view})


def test_a_miss_is_refused(client):
    with client.lookup(manifest_of(rows("k")), PROMPT) as hit, pytest.raises(ValueError, match="a miss"):
        Transfers("cpu").restore(hit, {"k": half(2, 0, 32)})


def test_the_rates_are_of_restores_that_are_right(device):
    rates = _rates.measure(Transfers(device), _rates.Shape(layers=2, heads=2, head_values=32, tokens=64))
    assert list(rates) == ["copy", "exact", "q8", "small"]


def test_the_self_check_names_a_missing_gpu():
    result = subprocess.run(
        [sys.executable, "-m", "statecache.gpu", "--device", "99"], capture_output=True, text=True
    )
    assert (result.returncode, "there is no GPU 99" in result.stderr) == (2, True)
