"""A private Valkey on loopback, and a client of it, for the benchmark and the fleet suite."""

import socket
from pathlib import Path
from typing import Any, BinaryIO, Self

from loopback import ServerProcess, free_ports

_WAIT_SECONDS = 30


def _read_reply(stream: BinaryIO) -> Any:
    line = stream.readline()
    kind, rest = line[:1], line[1:-2]
    if kind == b"*":
        return [_read_reply(stream) for _ in range(int(rest))]
    if kind == b"$":
        return None if int(rest) < 0 else stream.read(int(rest) + 2)[:-2]
    if kind == b":":
        return int(rest)
    if kind != b"+":
        raise ConnectionError(f"Valkey answers {line!r}")
    return rest


class ValkeyServer:
    """It saves nothing, and ends with the thread that started it. `flags` are valkey-server's own."""

    def __init__(self, directory: Path, *flags: str, password: str = "") -> None:
        self.port, self.spare_port = free_ports(2)
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.flags = [*flags, *(["--requirepass", password] if password else [])]
        self._password = password
        self._directory = directory
        self._process: ServerProcess | None = None
        directory.mkdir(parents=True)

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def start(self) -> None:
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--logfile", "log"]
        self._process = ServerProcess(
            ["valkey-server", *flags, *self.flags], lambda: self.call("PING"), cwd=self._directory
        )

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def call(self, *words: str | bytes | int) -> Any:
        with (
            socket.create_connection(("127.0.0.1", self.port), _WAIT_SECONDS) as link,
            link.makefile("rb") as replies,
        ):
            for command in [("AUTH", self._password), words] if self._password else [words]:
                parts = [word if isinstance(word, bytes) else str(word).encode() for word in command]
                link.sendall(
                    b"*%d\r\n" % len(parts) + b"".join(b"$%d\r\n%s\r\n" % (len(part), part) for part in parts)
                )
                reply = _read_reply(replies)
        return reply

    def info(self, name: str) -> str:
        """One field of INFO."""
        lines = self.call("INFO").decode().splitlines()
        return str(next(line.split(":", 1)[1] for line in lines if line.startswith(f"{name}:")))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
