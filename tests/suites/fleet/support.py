import concurrent.futures
import json
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

from loopback import fetch, wait_for
from loopback import free_port as free_port

import statecache as sc

PROGRAMS = Path(sc.__file__).parent / "bin"


def page(port, path):
    return fetch(f"127.0.0.1:{port}", path)


def check_config(*flags):
    command = [PROGRAMS / "statecached", "--check-config", *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=30)


class Node(sc.Daemon):
    """One machine's daemon."""

    def client(self, **options):
        return super().client(**({"lookup_timeout": 60} | options))

    def stat(self, name):
        return self.admin.stats()[name]

    @property
    def bucket(self):
        return self.admin.status()["bucket"]

    def settle(self, seconds=40):
        """Waits until nothing is left to send or fetch."""
        gauges = ("s3_queued_uploads", "s3_fetches", "s3_pending_clears")
        wait_for(lambda: not any(map(self.admin.stats().__getitem__, gauges)), seconds)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.stop()

    def wipe(self):
        self.kill()
        shutil.rmtree(self.directory)

    def cli(self, *words):
        """The exit status, and the answer: parsed, if it was asked for with --json."""
        command = [PROGRAMS / "statecache", *words, "--admin-socket", self.admin_socket]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        return done.returncode, json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr


class Fleet:
    """Daemons with a directory each, and a prefix of the bucket that no other test has."""

    def __init__(self, server, directory):
        self.server = server
        self.prefix = f"tests/{uuid.uuid4().hex}"
        self._directory = directory
        self._nodes = []

    def node(self, through=None, directory=None, **settings):
        if not self._nodes:
            self.server.wait_for_puts()
        # Lookups wait long, so that a busy machine can't turn a hit into a miss.
        usual = {"capacity": "1GiB", "s3_lookup_timeout": "20s", "s3_poll_interval": "100ms"}
        usual |= self.server.settings(self.prefix) | ({"s3_endpoint": through.endpoint} if through else {})
        directory = directory or self._directory / f"node{len(self._nodes)}"
        self._nodes.append(Node(directory, **(usual | settings)))
        return self._nodes[-1].start()

    def objects(self, kind=""):
        """The sizes by key: of all state, or of one kind, which is b, c, k, kb or manifest."""
        start = f"{self.prefix}/data/"
        sizes = self.server.sizes(start)
        return {key: sizes[key] for key in sizes if not kind or kind in key[len(start) :].split("/")[3:4]}

    def close(self):
        started = [node for node in self._nodes if node.log]
        try:
            for node in started:
                print(f"--- {node.directory.name}\n{node.log}")
                said = node.log + json.dumps([node.admin.status(), node.admin.stats(), node.admin.config()])
                for secret in (*self.server.writer, *self.server.reader):
                    assert secret not in said
        finally:
            with concurrent.futures.ThreadPoolExecutor(8) as pool:
                list(pool.map(Node.stop, self._nodes))
