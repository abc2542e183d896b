"""NVIDIA Dynamo's real indexer, and what every adapter's events must tell it."""

import collections
import contextlib
import os
import signal
import socket
import subprocess
import time

import msgspec
import requests
import zmq
from engine_support import flood, free_port, text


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
        self.checks_parents = False
        self._held = collections.defaultdict(set)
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

    def hashes(self):
        """What a router has that forgets everything when it is told to: those on the GPU, and on the disk."""
        while self._listener.poll(0):
            for event in msgspec.msgpack.decode(self._listener.recv_multipart()[-1])[1]:
                held = self._held["DISK" if event.get("medium") == "STORAGE" else event.get("medium")]
                if event["type"] == "AllBlocksCleared":
                    self._held.clear()
                elif event["type"] == "BlockStored":
                    if event["medium"] in ("STORAGE", "DISK") and self.checks_parents:
                        assert event["parent_block_hash"] in (None, *held)
                    held.update(event["block_hashes"])
                else:
                    held.difference_update(event["block_hashes"])
        return set(self._held["GPU"]), set(self._held["DISK"])


def forget(engine):
    engine.forget()
    engine.ask(text(3, 4))  # vLLM publishes its own events only after a step


def check_events(daemon, start, page):
    """`start` gives an engine that publishes on a port, and has `ask` and `forget`."""
    prompt, salted = text(20 * page + 5, 1), text(4 * page + 5, 2)
    branch, whole = prompt[: 11 * page + 3] + text(2 * page, 3), 20 * page
    port = free_port()
    with start(port) as engine, Indexer(port, page) as indexer:
        time.sleep(2)  # ZeroMQ doesn't say when a subscription has arrived
        engine.ask(prompt)
        wait_for(lambda: indexer.matched(prompt), (whole, whole))
        wait_for(lambda: [*map(len, indexer.hashes())], [20, 20])
        on_gpu, _ = indexer.hashes()
        forget(engine)
        wait_for(lambda: indexer.matched(prompt), (0, whole))
        wait_for(indexer.hashes, (set(), on_gpu), 10)

        flood(daemon, 128)
        wait_for(lambda: indexer.matched(prompt), (0, 0))
        engine.ask(salted, cache_salt="secret")
        for each in (prompt[: 6 * page + 1], prompt, branch):  # as a chat's turns are
            engine.ask(each)
        forget(engine)
        wait_for(lambda: indexer.matched(branch), (0, 13 * page))
        wait_for(lambda: len(indexer.hashes()[1]), 22)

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
        wait_for(indexer.hashes, (set(), set()))
        indexer.checks_parents = True
        daemon.start()
        wait_for(lambda: indexer.matched(prompt), (0, whole))
        wait_for(lambda: len(indexer.hashes()[1]), 22)
        daemon.admin.clear(all=True)
        wait_for(lambda: indexer.matched(prompt), (0, 0))
