"""The shared tier, with SeaweedFS on loopback: a remote hit beside curl, and local hits beside no tier."""

import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import misses_and_hits
import numpy as np
from distant_relay import DistantRelay
from loopback import wait_for
from s3_server import REGION, S3Server

import statecache

# An 8B-class model, as in the store's benchmark: 128 KiB a token, so a block is an object of 32 MiB.
MANIFEST = statecache.Manifest(
    {
        "version": 1,
        "identity": {"weights": "bench"},
        "tensors": [
            {"name": f"{{layer}}.{role}", "layers": 32, "role": role, "dtype": "f16"}
            | {"shape": ["batch", 8, "prefix_tokens", 128]}
            for role in ("key", "value")
        ],
    }
)
TOKENS = 4096
PROMPT = list(range(TOKENS))
QUESTION_TOKENS = 32  # under s3_min_tokens
LONG_QUESTION_TOKENS = 512  # so that the bucket is searched, in vain
ROUNDS = 5
LOCAL_ROUNDS = 21
LOOKUPS = 200
CURL_CONNECTIONS = (2, 4, 8, 16)
WAIT_SECONDS = 60


class Case(NamedTuple):
    label: str
    token_bytes: int
    block_tokens: int
    is_keyed: bool = False


CASES = (
    Case("12 KiB a token, blocks of 256", 12 << 10, 256),
    Case("12 KiB a token, blocks of 16", 12 << 10, 16),
    Case("12 KiB a token, keyed blocks of 16", 12 << 10, 16, is_keyed=True),
    Case("128 KiB a token, blocks of 256", 128 << 10, 256),
)


class State:
    """Values to store, and touched buffers to read them into."""

    def __init__(self) -> None:
        random = np.random.default_rng(1)
        self.values = {
            spec.name: random.standard_normal(MANIFEST.shape(spec.name, TOKENS), np.float32).astype("f2")
            for spec in MANIFEST.tensors
        }
        self._buffers = {name: np.ones_like(values) for name, values in self.values.items()}

    def restore(self, client: statecache.Client, prompt: Sequence[int]) -> tuple[float, float]:
        """The seconds of the lookup, and of it and the read. The check that follows isn't timed."""
        for buffer in self._buffers.values():
            buffer.fill(0)
        keyed = statecache.Prompt(prompt)
        started = time.perf_counter()
        with client.lookup(MANIFEST, keyed, timeout=2 * WAIT_SECONDS) as hit:
            found = time.perf_counter()
            if hit.tokens != TOKENS:
                raise RuntimeError(f"the hit has {hit.tokens} tokens, expected {TOKENS}")
            hit.read(self._buffers, threads=2)
            ended = time.perf_counter()
        for name, values in self.values.items():
            if not np.array_equal(values.view("u8"), self._buffers[name].view("u8")):
                raise RuntimeError(f"{name} was read wrong")
        return found - started, ended - started


def new_daemon(directory: Path, server: S3Server | None) -> statecache.Daemon:
    tier = server.settings("bench") | {"s3_lookup_timeout": f"{WAIT_SECONDS}s"} if server else {}
    return statecache.Daemon(directory, capacity="4G", start_timeout=WAIT_SECONDS, **tier)


def store(daemon: statecache.Daemon, state: State) -> None:
    daemon.client().put(MANIFEST, PROMPT, state.values, sync=True)
    wait_for_uploads(daemon)


def wait_for_uploads(daemon: statecache.Daemon) -> None:
    wait_for(lambda: not daemon.admin.stats().get("s3_queued_uploads"), WAIT_SECONDS, "the uploads")


def download_s(server: S3Server, sizes: dict[str, int], directory: Path, connections: int) -> float:
    directory.mkdir()
    lines = [f'user = "{server.writer.access_key}:{server.writer.secret_key}"']
    for number, key in enumerate(sizes):
        lines += [f'url = "{server.endpoint}/{server.bucket}/{key}"', f'output = "{directory}/{number}"']
    command = ["curl", "--disable", "--no-progress-meter", "--fail", "--noproxy", "*", "--config", "-"]
    command += ["--parallel", "--parallel-immediate", "--parallel-max", str(connections)]
    command += ["--aws-sigv4", f"aws:amz:{REGION}:s3", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    os.sync()
    started = time.perf_counter()
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    seconds = time.perf_counter() - started
    if sum(file.stat().st_size for file in directory.iterdir()) != sum(sizes.values()):
        raise RuntimeError("curl didn't get every byte")
    shutil.rmtree(directory)
    return seconds


def print_rates(label: str, amount: float, times: Sequence[float]) -> None:
    spread = f"{amount / max(times):.2f} to {amount / min(times):.2f}"
    print(f"  {label:<34}{amount / statistics.median(times):>7.2f}{spread:>19}", flush=True)


def alternate(rounds: int, *sides: Callable[[], None]) -> None:
    for number in range(rounds):
        for side in sides[:: 1 if number % 2 else -1]:
            side()


def remote_hits(server: S3Server, state: State, directory: Path) -> dict[str, float]:
    sizes = server.sizes("bench/data/")
    files = directory / "download"
    download_s(server, sizes, files, 4)  # warms the server up
    connections = min(
        CURL_CONNECTIONS, key=lambda count: min(download_s(server, sizes, files, count) for _ in range(2))
    )
    ours: list[tuple[float, float]] = []
    plain: list[float] = []

    def restore() -> None:
        with new_daemon(directory / "empty", server) as daemon:
            os.sync()
            ours.append(state.restore(daemon.client(), PROMPT))
        shutil.rmtree(directory / "empty")

    alternate(ROUNDS, restore, lambda: plain.append(download_s(server, sizes, files, connections)))
    lookups, restores = zip(*ours, strict=True)
    gigabytes = MANIFEST.size(TOKENS).raw_bytes / 1e9
    print(f"{'A remote hit':<36}{'GB/s':>7}{'spread':>19}   ({gigabytes:.2f} GB in {len(sizes)} objects)")
    print_rates("lookup and read, empty daemon", gigabytes, restores)
    print_rates("the lookup alone", gigabytes, lookups)
    print_rates(f"curl to files, {connections} connections", gigabytes, plain)
    plain_s = statistics.median(plain)
    return {
        "s3_read": plain_s / statistics.median(restores),
        "s3_fetch": plain_s / statistics.median(lookups),
    }


class LocalSide:
    def __init__(self, daemon: statecache.Daemon, state: State) -> None:
        self.restores: list[float] = []
        self.long_restores: list[float] = []
        self.lookups: list[float] = []
        self._client = daemon.client()
        self._state = state

    def run(self) -> None:
        self.long_restores.append(self._state.restore(self._client, PROMPT + [7] * LONG_QUESTION_TOKENS)[1])
        prompt = PROMPT + [7] * QUESTION_TOKENS
        self.restores.append(self._state.restore(self._client, prompt)[1])
        keyed = statecache.Prompt(prompt)
        started = time.perf_counter()
        for _ in range(LOOKUPS):
            self._client.lookup(MANIFEST, keyed).release()
        self.lookups.append(time.perf_counter() - started)


def local_hits(
    daemons: Iterable[statecache.Daemon],
    fill: Callable[[statecache.Daemon, State], None],
    state: State,
    feature: str,
    ratio: str,
) -> dict[str, float]:
    """`daemons` are one with the feature and one without. The ratios' names start with `ratio`."""
    with contextlib.ExitStack() as running:
        sides = []
        for daemon in daemons:
            fill(running.enter_context(daemon), state)
            sides.append(LocalSide(daemon, state))
        on, off = sides
        os.sync()
        alternate(LOCAL_ROUNDS, on.run, off.run)
    gigabytes = MANIFEST.size(TOKENS).raw_bytes / 1e9
    print(f"{'Local hits':<36}{'rate':>7}{'spread':>19}")
    for label, side in ((f"{feature} on", on), (f"{feature} off", off)):
        print_rates(f"lookup and read, {label}, GB/s", gigabytes, side.restores)
        print_rates("the same before a long question", gigabytes, side.long_restores)
        print_rates(f"lookups, {label}, thousands/s", LOOKUPS / 1000, side.lookups)
    return {
        ratio: statistics.median(off.restores) / statistics.median(on.restores),
        f"{ratio}_search": statistics.median(off.long_restores) / statistics.median(on.long_restores),
        f"{ratio}_lookup": statistics.median(off.lookups) / statistics.median(on.lookups),
    }


def first_request(server: S3Server, relay: DistantRelay, directory: Path, case: Case) -> float:
    """Prints what new daemons get with the default wait, and gives the median share of the tokens."""
    shape = ["prefix_tokens", case.token_bytes // 2]
    manifest = statecache.Manifest(
        {"version": 1, "identity": {"weights": case.label}, "block_tokens": case.block_tokens}
        | {"tensors": [{"name": "k", "role": "key", "dtype": "f16", "shape": shape}]}
    )
    rows = np.random.default_rng(1).integers(0, 0x7000, (TOKENS, case.token_bytes // 2), "u2").view("f2")
    begins = range(0, TOKENS, case.block_tokens)
    keys = [str(begin) for begin in begins]
    with new_daemon(directory / "writer", server) as writer:
        if case.is_keyed:
            blocks = [
                statecache.KeyedBlock(str(begin), case.block_tokens, {"k": rows[begin:][: case.block_tokens]})
                for begin in begins
            ]
            writer.client().put_blocks(manifest, blocks)
        else:
            writer.client().put(manifest, PROMPT, {"k": rows})
        wait_for_uploads(writer)
    shutil.rmtree(directory / "writer")

    tokens, answered, fetched = [], [], []
    settings = server.settings("bench") | {"s3_endpoint": relay.endpoint, "capacity": "4G"}
    for _ in range(ROUNDS):
        with statecache.Daemon(directory / "new", start_timeout=WAIT_SECONDS, **settings) as daemon:
            client = daemon.client(lookup_timeout=WAIT_SECONDS)
            started = time.perf_counter()
            if case.is_keyed:
                tokens.append(sum(client.probe_blocks(manifest, keys)))
            else:
                tokens.append(client.probe(manifest, PROMPT + [7] * LONG_QUESTION_TOKENS).tokens)
            answered.append(time.perf_counter() - started)
            while daemon.admin.stats()["s3_fetches"] and time.perf_counter() < started + WAIT_SECONDS:
                time.sleep(0.01)
            fetched.append(time.perf_counter() - started)
        shutil.rmtree(directory / "new")
    got, answered_s, fetched_s = (statistics.median(each) for each in (tokens, answered, fetched))
    print(f"  {case.label:<42}{got:>7.0f}{answered_s:>12.2f}{fetched_s:>12.2f}", flush=True)
    return got / TOKENS


def first_requests(server: S3Server, directory: Path) -> dict[str, float]:
    print(f"{'A new machine, 30 ms from the bucket':<44}{'tokens':>7}{'answer, s':>12}{'all, s':>12}")
    with DistantRelay(server.port) as relay:
        return {
            "s3_first": statistics.mean([first_request(server, relay, directory, case) for case in CASES])
        }


def measure(only: str | None) -> dict[str, float]:
    state = State()
    ratios: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name, S3Server(Path(name) / "s3") as server:
        server.wait_for_puts()
        directory = Path(name)
        if only in (None, "s3_read", "s3_fetch"):
            with new_daemon(directory / "writer", server) as writer:
                store(writer, state)
            shutil.rmtree(directory / "writer")
            ratios |= remote_hits(server, state, directory)
        if only in (None, "s3_local", "s3_local_search", "s3_local_lookup"):
            daemons = (new_daemon(directory / side, tier) for side, tier in (("on", server), ("off", None)))
            ratios |= local_hits(daemons, store, state, "tier", "s3_local")
        if only in (None, "s3_first"):
            ratios |= first_requests(server, directory)
    return ratios


if __name__ == "__main__":
    misses_and_hits.main(measure)
