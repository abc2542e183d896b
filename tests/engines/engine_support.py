"""What the engines' suites have in common."""

import contextlib
import os
import random
import signal
import socket
import time

import numpy as np

import statecache


def text(length, seed):
    numbers = random.Random(seed)
    return [10 + seed, *(numbers.randrange(10, 200) for _ in range(length - 1))]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it didn't happen"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def stalled(daemon):
    os.kill(daemon.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, daemon.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)  # till then it answers
    try:
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


def totals_after(daemon, requests):
    """Those of `statecache report`, once exactly so many requests are counted."""
    wait_until(lambda: daemon.admin.report()["totals"]["requests"] >= requests)
    totals = daemon.admin.report()["totals"]
    assert totals["requests"] == requests
    return totals


def flood(daemon, mebibytes):
    """Under LRU, twice the capacity leaves nothing older."""
    tensor = {"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 1 << 16]}
    manifest = statecache.Manifest({"version": 1, "identity": {"weights": "flood"}, "tensors": [tensor]})
    rows = {"rows": np.zeros((16, 1 << 16), np.uint8)}
    for _ in range(mebibytes):
        daemon.client().put_blocks(manifest, [statecache.KeyedBlock(os.urandom(8), 16, rows)])


class Askable:
    """What tests do with any engine that has `ask` and `forget`."""

    def fresh(self, prompt, **fields):
        """The reply of an engine that has nothing in memory, with all of it stored afterwards."""
        self.forget()
        reply = self.ask(prompt, **fields)
        self.forget()
        return reply

    def uncached(self, prompt, **fields):
        reply = self.fresh(prompt, cache_salt=os.urandom(8).hex(), **fields)
        assert reply.cached == 0
        return reply


class Reported:
    """What `statecache report` has gained since this was made."""

    def __init__(self, daemon):
        self._daemon = daemon
        self._before = self._flat(daemon.admin.report()["totals"])

    def after(self, requests):
        """The figures once exactly so many requests are counted, with the losses by their names."""
        totals = self._flat(totals_after(self._daemon, self._before["requests"] + requests))
        return {name: value - self._before[name] for name, value in totals.items()}

    @staticmethod
    def _flat(totals):
        return totals.pop("lost_tokens") | totals
