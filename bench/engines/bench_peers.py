"""Peers, with Valkey on loopback: a pull beside a direct read, local hits, and the load on Valkey."""

import os
import secrets
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import misses_and_hits
import numpy as np
from bench_s3 import MANIFEST, PROMPT, TOKENS, WAIT_SECONDS, State, alternate, local_hits, print_rates
from loopback import wait_for
from valkey_server import ValkeyServer

import statecache

ROUNDS = 9
GIGABYTES = MANIFEST.size(TOKENS).raw_bytes / 1e9
# The directory's load doesn't depend on a block's size, so these are small.
SMALL = statecache.Manifest(
    {
        "version": 1,
        "identity": {"weights": "small"},
        "tensors": [{"name": "k", "role": "key", "dtype": "f16", "shape": ["prefix_tokens", 32]}],
    }
)
REQUESTS = 500
NEW_TOKENS = 1024  # of a request's TOKENS
IDLE_SECONDS = 5


class Fleet:
    def __init__(self, valkey: ValkeyServer, directory: Path) -> None:
        self.valkey = valkey
        self.directory = directory
        (directory / "secret").write_text(secrets.token_hex(32))

    def daemon(self, name: str, **settings: Any) -> statecache.Daemon:
        return statecache.Daemon(
            self.directory / name,
            capacity="4G",
            listen="127.0.0.1:0",
            allow_insecure_listen="true",
            directory_secret_file=str(self.directory / "secret"),
            peer_networks="127.0.0.1",
            peer_lookup_timeout=f"{WAIT_SECONDS}s",
            config=str(self._config()),
            **settings,
        )

    def _config(self) -> Path:
        path = self.directory / "fleet.toml"
        path.write_text(f'directory = "{self.valkey.url}"\n')
        return path


def wait_until_announced(daemon: statecache.Daemon) -> None:
    wait_for(lambda: not (daemon.admin.status()["directory"] or {}).get("is_announcing"), WAIT_SECONDS)


def store(daemon: statecache.Daemon, state: State) -> None:
    daemon.client().put(MANIFEST, PROMPT, state.values, sync=True)
    wait_until_announced(daemon)


def remote_hits(fleet: Fleet, state: State, has_tls: bool) -> dict[str, float]:
    tls: dict[str, Any] = {}
    if has_tls:
        certificate, key = fleet.directory / "certificate.pem", fleet.directory / "key.pem"
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            [*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
        )
        tls = {"tls_certificate": certificate, "tls_key": key, "peer_ca": certificate}
    pulled: list[tuple[float, float]] = []
    direct: list[float] = []
    with fleet.daemon("holder", **tls) as holder:
        store(holder, state)

        def pull() -> None:
            with fleet.daemon("empty", **tls) as daemon:
                os.sync()
                pulled.append(state.restore(daemon.client(), PROMPT))
            shutil.rmtree(fleet.directory / "empty")

        def read_directly() -> None:
            os.sync()
            client = statecache.Client(holder.admin.status()["listen"], tls_ca=tls.get("peer_ca"))
            direct.append(state.restore(client, PROMPT)[1])

        alternate(ROUNDS, pull, read_directly)
    shutil.rmtree(fleet.directory / "holder")
    lookups, restores = zip(*pulled, strict=True)
    print(f"{'A hit on a peer' + (', with TLS' if has_tls else ''):<36}{'GB/s':>7}{'spread':>19}")
    print_rates("lookup and read, empty daemon", GIGABYTES, restores)
    print_rates("the lookup alone", GIGABYTES, lookups)
    print_rates("a direct read from the holder", GIGABYTES, direct)
    return {
        "peer_read_tls" if has_tls else "peer_read": statistics.median(direct) / statistics.median(restores)
    }


def directory_load(fleet: Fleet) -> None:
    """Requests that share all but their last NEW_TOKENS. Each figure includes the idle load meanwhile."""
    rows = {"k": np.zeros(SMALL.shape("k", TOKENS), "f2")}
    prompts = [PROMPT[:-NEW_TOKENS] + [TOKENS + number] * NEW_TOKENS for number in range(REQUESTS)]
    names = ("directory_commands", "directory_sent_bytes", "directory_received_bytes")
    print(f"{'The directory':<36}{'commands':>9}{'sent':>8}{'received':>10}{'CPU, us':>9}")
    with fleet.daemon("load") as daemon:
        client = daemon.client()
        client.put(SMALL, PROMPT, rows)

        def counts() -> list[float]:
            wait_until_announced(daemon)
            stats = daemon.admin.stats()
            seconds = sum(float(fleet.valkey.info(f"used_cpu_{kind}")) for kind in ("sys", "user"))
            return [*(stats[name] for name in names), seconds * 1e6]

        def print_growth(label: str, before: list[float], times: int) -> None:
            each = [(now - then) / times for now, then in zip(counts(), before, strict=True)]
            print(f"  {label:<34}{each[0]:>9.1f}{each[1]:>8.0f}{each[2]:>10.0f}{each[3]:>9.0f}")

        before = counts()
        time.sleep(IDLE_SECONDS)
        print_growth("an idle second", before, IDLE_SECONDS)
        before = counts()
        for prompt in prompts:
            client.probe(SMALL, prompt)
        print_growth(f"a lookup, {NEW_TOKENS} tokens short", before, REQUESTS)
        before, memory, keys = counts(), int(fleet.valkey.info("used_memory")), fleet.valkey.call("DBSIZE")
        for prompt in prompts:
            client.put(SMALL, prompt, rows)
        print_growth(f"a put of {NEW_TOKENS} new tokens", before, REQUESTS)
        each = (int(fleet.valkey.info("used_memory")) - memory) / (fleet.valkey.call("DBSIZE") - keys)
        print(f"  Valkey's memory for a block: {each:.0f} bytes", flush=True)


def measure(only: str | None) -> dict[str, float]:
    state = State()
    ratios: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name, ValkeyServer(Path(name) / "valkey") as valkey:
        fleet = Fleet(valkey, Path(name))
        for ratio in ("peer_read", "peer_read_tls"):
            if only in (None, ratio):
                ratios |= remote_hits(fleet, state, has_tls=ratio.endswith("tls"))
        if only is None or only.startswith("peer_local"):
            daemons = (fleet.daemon("on"), statecache.Daemon(fleet.directory / "off", capacity="4G"))
            ratios |= local_hits(daemons, store, state, "peers", "peer_local")
        if only is None:
            directory_load(fleet)
    return ratios


if __name__ == "__main__":
    misses_and_hits.main(measure)
