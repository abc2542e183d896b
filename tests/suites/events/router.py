"""NVIDIA Dynamo's real indexer, and what every adapter's events must tell it."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import time

import msgspec
import numpy as np
import requests
import zmq

import statecache


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def text(length, seed):
    numbers = random.Random(seed)
    return [10 + seed, *(numbers.randrange(10, 200) for _ in range(length - 1))]


def wait_for(value_of, expected, seconds=90):
    deadline = time.monotonic() + seconds
    while (value := value_of()) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert value == expected


class Indexer(contextlib.AbstractContextManager):
    """It listens on every address, so the suite runs in a network that has only loopback."""

    def __init__(self, events_port, block_size):
        assert [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))] == []
        port = free_port()
        command = [os.environ["STATECACHE_INDEXER_PYTHON"], "-m", "dynamo.indexer", "--port", str(port)]
        self._process = subprocess.Popen(command, env={"PATH": os.environ["PATH"]}, start_new_session=True)
        self._url = f"http://127.0.0.1:{port}"
        self._http = requests.Session()
        self._http.trust_env = False
        endpoint = f"tcp://127.0.0.1:{events_port}"
        self._listener = zmq.Context.instance().socket(zmq.SUB)
        self._listener.subscribe(b"")
        self._listener.connect(endpoint)
        self._worker = {
            "instance_id": 1,
            "endpoint": endpoint,
            "model_name": "model",
            "block_size": block_size,
        }

    def __enter__(self):
        def registers():
            with contextlib.suppress(requests.ConnectionError):
                return self._http.post(f"{self._url}/register", json=self._worker, timeout=10).ok

        try:
            wait_for(registers, True)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._listener.close(0)
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def matched(self, prompt):
        """The tokens on the GPU, and those up to the disk."""
        answer = self._http.post(
            f"{self._url}/query", json={"token_ids": prompt, "model_name": "model"}, timeout=10
        )
        worker = answer.json()["instances"].get("1", {})
        return worker.get("gpu", 0), worker.get("disk", 0)

    def stored_hashes(self):
        """Of the events since the last call: those on the GPU, and those on the disk."""
        on_gpu, on_disk = set(), set()
        while self._listener.poll(0):
            for event in msgspec.msgpack.decode(self._listener.recv_multipart()[-1])[1]:
                if event["type"] == "BlockStored":
                    hashes = {"GPU": on_gpu, "STORAGE": on_disk, "DISK": on_disk}.get(event["medium"], set())
                    hashes.update(event["block_hashes"])
        return on_gpu, on_disk


def flood(daemon):
    """Twice the capacity, which under LRU leaves nothing older."""
    tensor = {"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 1 << 16]}
    manifest = statecache.Manifest({"version": 1, "identity": {"weights": "flood"}, "tensors": [tensor]})
    rows = {"rows": np.zeros((16, 1 << 16), np.uint8)}
    for _ in range(128):
        daemon.client().put_blocks(manifest, [statecache.KeyedBlock(os.urandom(8), 16, rows)])


def check_events(daemon, start, page):
    """`start` gives an engine that publishes on a port, and has `ask` and `forget`."""
    prompt, salted = text(20 * page + 5, 1), text(4 * page + 5, 2)
    branch, whole = prompt[: 11 * page + 3] + text(2 * page, 3), 20 * page
    port = free_port()
    with start(port) as engine, Indexer(port, page) as indexer:
        time.sleep(2)  # ZeroMQ doesn't say when a subscription has arrived
        engine.ask(prompt)
        wait_for(lambda: indexer.matched(prompt), (whole, whole))
        on_gpu, _ = indexer.stored_hashes()
        # That makes routers forget everything, so what the daemon holds must be announced again.
        engine.forget()
        wait_for(lambda: indexer.matched(prompt), (0, whole))
        assert indexer.stored_hashes()[1] == on_gpu
        assert len(on_gpu) == 20

        flood(daemon)
        wait_for(lambda: indexer.matched(prompt), (0, 0))
        engine.ask(salted, cache_salt="secret")
        for each in (prompt, branch):
            engine.ask(each)
        engine.forget()
        wait_for(lambda: indexer.matched(branch), (0, 13 * page))
        assert len(indexer.stored_hashes()[1]) == 22

    os.kill(daemon.pid, signal.SIGKILL)
    daemon.stop()
    daemon.start()
    # This engine gets no request, and its router comes after it.
    port = free_port()
    with start(port), Indexer(port, page) as indexer:
        wait_for(lambda: indexer.matched(prompt), (0, whole), 300)
        wait_for(lambda: indexer.matched(branch), (0, 13 * page))
        daemon.stop()
        wait_for(lambda: indexer.matched(prompt), (0, 0))
        daemon.start()
        wait_for(lambda: indexer.matched(prompt), (0, whole))
        daemon.admin.clear(all=True)
        wait_for(lambda: indexer.matched(prompt), (0, 0))
