"""A private daemon on a directory."""

import atexit
import collections
import contextlib
import hashlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

from . import _checks
from ._admin import Admin
from ._capture import drain_queues
from ._client import Client
from ._errors import Error, ErrorCode
from ._programs import program_path

_STOP_SECONDS = 30.0
_STATUS_SECONDS = 5.0
_LOG_LINES = 200
_MAX_SOCKET_PATH_BYTES = 107
_OWN_SETTINGS = ("data_dir", "socket", "admin_socket")
# These are meant for another daemon, or for the service that this process is.
_FOREIGN_VARIABLES = ("STATECACHE_", "NOTIFY_SOCKET", "LISTEN_", "WATCHDOG_", "JOURNAL_STREAM")


class _Process:
    """A daemon that can't outlive this process. The kernel ties it to a thread, which therefore stays."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self.parent = os.getpid()
        self.lines: collections.deque[bytes] = collections.deque(maxlen=_LOG_LINES)
        tether = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_tether.py")), str(self.parent)]
        started: queue.SimpleQueue[subprocess.Popen[bytes] | Exception] = queue.SimpleQueue()
        self._keeper = threading.Thread(
            target=self._keep,
            args=([*tether, *command], environment, started),
            name="statecached",
            daemon=True,
        )
        self._keeper.start()
        outcome = started.get()
        if isinstance(outcome, Exception):
            raise Error(f"can't start the daemon: {outcome}", ErrorCode.UNAVAILABLE) from outcome
        self.child = outcome

    def _keep(self, command: list[str], environment: dict[str, str], started: queue.SimpleQueue[Any]) -> None:
        try:
            # Its own session keeps Ctrl-C from it, so that queued puts can still be stored.
            child = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
        except Exception as error:
            started.put(error)
            return
        started.put(child)
        assert child.stdout is not None
        with child.stdout as output:
            while chunk := output.read(1 << 16):
                self.lines.extend(chunk.splitlines(keepends=True))
        child.wait()

    def has_ended(self, within: float) -> bool:
        try:
            self.child.wait(within)
        except subprocess.TimeoutExpired:
            return False
        self._keeper.join(1)  # for its last words
        return True

    def end(self) -> None:
        self.child.terminate()
        self.child.send_signal(signal.SIGCONT)
        if not self.has_ended(_STOP_SECONDS):
            self.child.kill()
            self.has_ended(_STOP_SECONDS)


class Daemon:
    """A private statecached that keeps its store in `directory`, and never outlives this process.

    As a context manager it starts on entry and stops on exit. `capacity` is bytes, or text such as "20GiB".
    Any other setting of the daemon is a keyword too, such as `time_to_live="7d"`; STATECACHE_ variables are
    ignored. `start_timeout` is in seconds, and allows for the rebuilding of a large index.
    """

    def __init__(
        self,
        directory: _checks.PathLike,
        *,
        capacity: int | str | None = None,
        start_timeout: float = 300.0,
        **settings: str | float | None,
    ) -> None:
        self._directory = Path(os.path.realpath(os.path.expanduser(_checks.path("directory", directory))))  # noqa: PTH111
        self._start_seconds = _checks.milliseconds("start_timeout", start_timeout) / 1000
        self._runtime_dir, self._address, self._admin_socket = _choose_sockets(self._directory)
        for name in _OWN_SETTINGS:
            if name in settings:
                raise _checks.invalid(name, settings[name], "none, since the directory decides it")
        own = dict(zip(_OWN_SETTINGS, (self._directory, self._address, self._admin_socket), strict=True))
        self._flags = [
            f"--{name.replace('_', '-')}={_checks.path(name, str(value))}"
            for name, value in {**own, "capacity": capacity, **settings}.items()
            if value is not None
        ]
        self._process: _Process | None = None
        self._lock = threading.RLock()

    @property
    def directory(self) -> Path:
        """The store's directory."""
        return self._directory

    @property
    def address(self) -> str:
        """The socket for a `Client`, in this process or another. It stays the same across restarts."""
        return self._address

    @property
    def admin_socket(self) -> str:
        """The socket for an `Admin`, or for the CLI."""
        return self._admin_socket

    @property
    def admin(self) -> Admin:
        """Sends admin commands to this daemon."""
        return Admin(self._admin_socket)

    @property
    def pid(self) -> int:
        """The process that was last started. Raises `Error` before `start` and after `stop`."""
        process = self._process
        if process is None:
            raise Error("the daemon isn't started", ErrorCode.UNAVAILABLE)
        return process.child.pid

    @property
    def log(self) -> str:
        """The last 200 lines from the process that was last started. Empty after `stop`."""
        process = self._process
        return "" if process is None else b"".join(process.lines.copy()).decode(errors="replace")

    def client(self, **options: Any) -> Client:
        """A `Client` of this daemon, with those options."""
        return Client(self._address, **options)

    def start(self) -> Self:
        """Returns once the daemon serves. One that serves already is kept, and one that died is replaced."""
        if self._is_inherited():
            return self
        with self._lock:
            if self._process is not None:
                if self._serving_pid() == self.pid:
                    return self
                self._end()
            if (other := self._serving_pid()) is not None:
                raise Error(
                    f"{str(self._directory)!r} is in use by the daemon with pid {other}; "
                    f"to share it, use Client({self._address!r})",
                    ErrorCode.BUSY,
                )
            self._process = _Process([str(program_path("statecached")), *self._flags], self._environment())
            _started.add(self)
            try:
                self._wait_until_serving(self._process)
            except BaseException:
                self._end()
                raise
        return self

    def stop(self) -> None:
        """Gives this daemon's capture queues 10 seconds, and stops it. In a forked child it does nothing."""
        if self._is_inherited():
            return
        with self._lock:
            if self._process is not None:
                try:
                    drain_queues(self._address)
                finally:
                    self._end()

    def _is_inherited(self) -> bool:
        process = self._process
        return process is not None and process.parent != os.getpid()

    def _end(self) -> None:
        if self._process is not None:
            self._process.end()
        self._process = None
        _started.discard(self)

    def _environment(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN_VARIABLES)}
        return kept | {"XDG_RUNTIME_DIR": self._runtime_dir}

    def _serving_pid(self) -> int | None:
        with contextlib.suppress(Error):
            return int(Admin(self._admin_socket, timeout=_STATUS_SECONDS).status()["pid"])
        return None

    def _wait_until_serving(self, process: _Process) -> None:
        deadline = time.monotonic() + self._start_seconds
        failure = f"the daemon didn't start on {str(self._directory)!r}"
        while self._serving_pid() != process.child.pid:
            if process.has_ended(0.01):
                said = self.log.strip() or f"it ended with status {process.child.returncode}"
                raise Error(
                    f"{failure}: {said}", ErrorCode.BUSY if "in use" in said else ErrorCode.UNAVAILABLE
                )
            if time.monotonic() > deadline:
                message = f"{failure} within {self._start_seconds:g} s. {self.log}"
                raise Error(message.strip(), ErrorCode.DEADLINE_EXCEEDED)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"Daemon({str(self._directory)!r})"


def _choose_sockets(directory: Path) -> tuple[str, str, str]:
    """The daemon's XDG_RUNTIME_DIR, and both sockets.

    They lie in the daemon's default directory for sockets, which it makes and checks to be private. The
    store's own path may be too long for a socket, or on a file system that has none.
    """
    name = hashlib.sha256(bytes(directory)).hexdigest()[:24]
    runtime_dir = os.environ.get("XDG_RUNTIME_DIR", "")
    stem = f"{runtime_dir}/statecache/{name}"
    fits = len(os.fsencode(f"{stem}-admin.sock")) <= _MAX_SOCKET_PATH_BYTES
    if not (fits and runtime_dir.startswith("/") and os.access(runtime_dir, os.W_OK | os.X_OK)):
        runtime_dir, stem = "", f"/tmp/statecache-{os.geteuid()}/{name}"
    return runtime_dir, f"{stem}.sock", f"{stem}-admin.sock"


_started: set[Daemon] = set()


@atexit.register
def _stop_all() -> None:
    for daemon in _started.copy():
        daemon.stop()
