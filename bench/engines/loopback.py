"""What the benchmarks and the suites need to run servers on loopback. It imports no installed package."""

import contextlib
import random
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

_T = TypeVar("_T")
# Below the ports that the kernel hands out, so that no connection takes one during a restart.
_PORTS = range(20000, 32000)


def wait_for(condition: Callable[[], _T | None], seconds: float = 40, what: str = "a condition") -> _T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.01)
    return result


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def free_ports(count: int) -> list[int]:
    """For servers that are restarted."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, 1000):
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError(f"there aren't {count} free ports in {_PORTS}")


def fetch(address: str, path: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}{path}", timeout=30) as response:
        return str(response.read().decode())


def make_certificate(directory: Path, name: str = "IP:127.0.0.1") -> tuple[Path, Path]:
    """A self-signed certificate and its key."""
    directory.mkdir()
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    command = [*request.split(), "-addext", f"subjectAltName={name}"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


class ServerProcess:
    """It ends with the thread that started it. `options` are those of `subprocess.Popen`."""

    def __init__(
        self, command: Sequence[str], is_ready: Callable[[], object], seconds: float = 40, **options: Any
    ) -> None:
        """Returns once it is ready. Until then, `is_ready` may raise OSError."""
        self._child = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command], stdin=subprocess.DEVNULL, **options
        )
        self.pid = self._child.pid

        def has_started() -> object:
            if self._child.poll() is not None:
                raise RuntimeError(f"{command[0]} ended with status {self._child.returncode}")
            with contextlib.suppress(OSError):
                return is_ready()
            return False

        try:
            wait_for(has_started, seconds, command[0])
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
