"""LMCache in a process of its own."""

import multiprocessing
import os
import traceback

import numpy as np
from engine_support import wait_until

SHAPE = (2, 3, 16, 64)  # keys and values, layers, tokens, width
IDENTITY = {"weights": "v1", "requests_without": ["lora", "media_uuid", "cache_salt"]}


def noise(count=4, size=2 * 2 * 3 * 16 * 64):
    """Chunks of bits that are no NaN in any dtype."""
    return [
        (np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8) & 0xBF).tobytes()
        for seed in range(count)
    ]


def normal(count=4, shape=SHAPE):
    return [
        np.random.default_rng(seed).normal(size=shape).astype(np.float16).tobytes() for seed in range(count)
    ]


def _serve(pipe, directory):
    os.chdir(directory)
    import modes

    while True:
        request = pipe.recv()
        try:
            pipe.send((modes.call(*request), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class Process:
    """Passes each method call on to the mode that it opened last."""

    def __init__(self, directory):
        self._directory = directory
        self._start()

    def _start(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self._child = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(theirs, self._directory)
        )
        self._child.start()
        theirs.close()

    def kill(self):
        self._child.kill()
        self._child.join()

    def restart(self):
        self.kill()
        self._start()

    def open(self, mode, daemon, shapes=(SHAPE,), dtypes=("float16",), settings=None, **options):
        self.daemon = daemon
        options = {"address": daemon.address} | IDENTITY | options
        given = {name: value for name, value in options.items() if value is not None}
        getattr(self, mode)(given, shapes, dtypes, **settings or {})

    def save(self, chunks, **key):
        """Stores new chunks, and waits until the daemon has them."""
        expected = self.daemon.admin.stats()["blocks"] + len(chunks)
        self.store(chunks, **key)
        wait_until(lambda: self.daemon.admin.stats()["blocks"] == expected)

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            self._pipe.send((name, arguments, keywords))
            if not self._pipe.poll(120):
                self.restart()
                raise TimeoutError(f"{name} hangs")
            result, failure = self._pipe.recv()
            if failure:
                raise RuntimeError(failure)
            return result

        return call
