"""Runs the daemon, llama-server and the proxy on private addresses, for the llama.cpp benchmark and suite."""

import contextlib
import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from loopback import wait_for

WAIT_SECONDS = 60
_T = TypeVar("_T")
Arguments = Sequence[object]


def program(name: str) -> Path:
    return Path(os.environ["LLAMA_SUITE_PROGRAMS"], name)


def eventually(condition: Callable[[], _T | None], what: str) -> _T:
    return wait_for(condition, WAIT_SECONDS, what)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def restored(self) -> int:
        return int(self.headers["X-Statecache-Restored"])

    @property
    def cache_n(self) -> int:
        return int(self.json["timings"]["cache_n"])


class Process:
    def __init__(self, command: Arguments, log: Path, environment: Mapping[str, str]) -> None:
        self._log = log
        with log.open("wb") as output:
            self.child = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
            )

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def until(self, condition: Callable[[], _T | None], what: str) -> _T:
        """Fails at once if the process ends."""

        def checked() -> _T | None:
            if self.child.poll() is not None:
                raise RuntimeError(
                    f"ended with status {self.child.returncode} before {what}:\n{self.log[-3000:]}"
                )
            return condition()

        return eventually(checked, what)

    def until_logged(self, pattern: str) -> re.Match[str]:
        return self.until(lambda: re.search(pattern, self.log), repr(pattern))

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def stop(self) -> None:
        self.child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(15)
        self.kill()


class Server(Process):
    port = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def send(
        self, path: str, body: Any = None, key: str | None = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPConnection]:
        """A body makes it a POST. Bytes are sent as they are, and anything else as JSON."""
        headers = {"Content-Type": "application/json", **(headers or {})} | (
            {"Authorization": f"Bearer {key}"} if key else {}
        )
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, WAIT_SECONDS)
        ) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            yield connection

    def call(self, path: str, body: Any = None, key: str | None = None) -> Reply:
        with self.send(path, body, key) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def ok(self, path: str, body: Any = None, key: str | None = None) -> Reply:
        reply = self.call(path, body, key)
        if reply.status != 200:
            raise RuntimeError(f"{path} gave {reply.status}: {reply.body[:500]!r}")
        return reply

    def is_healthy(self) -> bool:
        with contextlib.suppress(ConnectionError):
            return self.call("/health").status == 200
        return False


class Proxy(Server):
    def status(self) -> Any:
        return self.ok("/statecache").json

    def settle(self) -> Any:
        """Gives the status once the slots are idle and the puts are done."""
        return self.ok("/statecache?wait=1").json

    def is_ready(self) -> bool:
        reply = self.call("/statecache")
        return reply.status == 200 and all(replica["ready"] for replica in reply.json["replicas"])

    def pid_of(self, replica: int) -> int:
        return int(re.findall(rf"replica {replica} has pid (\d+)", self.log)[-1])


class Site:
    """A directory with one store, and the processes that were started in it."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._numbers = itertools.count()
        self.directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="llama-")))
        self.address = self.directory / "engines.sock"
        self.processes: list[Process] = []
        # No default and no variable may lead to someone's real daemon, or change a server's settings.
        foreign = ("STATECACHE_", "LLAMA_", "NOTIFY_SOCKET")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.environment |= dict.fromkeys(
            ("XDG_RUNTIME_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(self.directory)
        )
        self.environment["STATECACHE_ADDRESS"] = str(self.address)
        self.environment["STATECACHE_ADMIN_SOCKET"] = str(self.directory / "admin.sock")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _start(self, kind: Callable[..., Any], command: Arguments, variables: Mapping[str, str]) -> Any:
        process = kind(
            command, self.directory / f"{next(self._numbers)}.log", {**self.environment, **variables}
        )
        self._stack.callback(process.stop)
        self.processes.append(process)
        return process

    def run(self, *command: object) -> subprocess.CompletedProcess[str]:
        arguments = list(map(str, command))
        return subprocess.run(
            arguments, env=self.environment, capture_output=True, text=True, timeout=WAIT_SECONDS
        )

    def stored_bytes(self) -> int:
        """What the store takes on disk, with its index."""
        self.run(program("statecache"), "flush").check_returncode()
        return sum(path.stat().st_size for path in (self.directory / "store").rglob("*") if path.is_file())

    def daemon(self, *more: object) -> Process:
        flags = ["--data-dir", self.directory / "store", "--socket", self.address, "--capacity", "8GiB"]
        daemon: Process = self._start(Process, [program("statecached"), *flags, *more], {})
        daemon.until(lambda: self.run(program("statecache"), "status").returncode == 0, "the daemon")
        return daemon

    def server(self, *flags: object, port: int = 0) -> Server:
        with socket.create_server(("127.0.0.1", port)) as free:
            port = free.getsockname()[1]
        server: Server = self._start(
            Server, ["llama-server", "--host", "127.0.0.1", "--port", port, *flags], {}
        )
        server.port = port
        server.until(server.is_healthy, "llama-server")
        return server

    def proxy(self, *flags: object, ready: bool = True, **variables: str) -> Proxy:
        # On a busy machine, the default could turn a hit into a miss.
        flags = flags if "--timeout" in flags else ("--timeout", "30s", *flags)
        command = [program("statecache-llama"), "--listen", "127.0.0.1:0", "--connect", self.address, *flags]
        proxy: Proxy = self._start(Proxy, command, variables)
        proxy.port = int(proxy.until_logged(r"listening on http://127\.0\.0\.1:(\d+)\n")[1])
        if ready:
            proxy.until(proxy.is_ready, "the replicas")
        return proxy
