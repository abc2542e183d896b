"""A Mooncake Store of our own: its master, and its segment in another process. Run this file for the latter.

Parts of Mooncake listen on every address, so it starts only where loopback is the one interface that is up.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mooncake

MASTER_PORT = 50051
SEGMENT_BYTES = 2 << 30
BUFFER_BYTES = 64 << 20
WAIT_SECONDS = 60
# It is faster with these than with its defaults.
SETTINGS = {"MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_SLICE_SIZE": str(1 << 20)}


def _connect(port: int, segment_bytes: int) -> Any:
    from mooncake.store import MooncakeDistributedStore  # it reads the settings

    store = MooncakeDistributedStore()
    master = f"127.0.0.1:{MASTER_PORT}"
    if status := store.setup(
        f"127.0.0.1:{port}", "P2PHANDSHAKE", segment_bytes, BUFFER_BYTES, "tcp", "", master
    ):
        raise RuntimeError(f"Mooncake's setup failed with {status}")
    return store


def _wait_for_master() -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", MASTER_PORT)) == 0:
                return
        time.sleep(0.1)
    raise RuntimeError("Mooncake's master didn't start")


@contextlib.contextmanager
def _running(*command: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def started() -> Iterator[Any]:
    """Gives a client that has no segment of its own."""
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        raise RuntimeError("Mooncake needs a network namespace of its own; run it through ./dev bench")
    os.environ.update(SETTINGS | dict(os.environ))
    master = Path(mooncake.__file__).with_name("mooncake_master")
    master.chmod(0o755)
    with _running(master, "--rpc_address=127.0.0.1", f"--rpc_port={MASTER_PORT}"):
        _wait_for_master()
        with _running(sys.executable, __file__) as segment:
            if b"ready\n" not in (segment.stdout or ()):
                raise RuntimeError("Mooncake's segment didn't start")
            with contextlib.closing(_connect(MASTER_PORT + 2, 0)) as client:
                yield client


if __name__ == "__main__":
    held = _connect(MASTER_PORT + 1, SEGMENT_BYTES)
    print("ready", flush=True)
    sys.stdin.read()
