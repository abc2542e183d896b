"""The daemon's admin commands."""

import json
import shlex
from pathlib import Path
from typing import Any

from . import _checks, _native
from ._errors import Error, ErrorCode, error_of
from ._manifest import Manifest

Answer = dict[str, Any]


class Admin:
    """Sends commands to a daemon's admin socket, and returns their answers as dicts. Failures raise `Error`.

    `socket` defaults to STATECACHE_ADMIN_SOCKET, or else the daemon's default. `timeout` is the seconds that
    one command may take. An id is 64 hex digits, or the first 4 or more.
    """

    def __init__(self, socket: _checks.PathLike | None = None, *, timeout: float = 600.0) -> None:
        self._socket = _checks.optional_path("socket", socket)
        self._timeout_ms = _checks.milliseconds("timeout", timeout)

    def help(self, command: str | None = None) -> Answer:
        """Lists the commands."""
        return self._run("help", command)

    def status(self) -> Answer:
        """Whether the daemon is serving, and where."""
        return self._run("status")

    def stats(self) -> Answer:
        """What the store holds, and the daemon's counters."""
        return self._run("stats")

    def report(self, *, since: float | str | None = None, namespace: str | None = None) -> Answer:
        """What was restored and lost within `since`, in seconds or like "24h". Left out, it is 7 days."""
        return self._run("report", since=_duration("since", since), namespace=namespace)

    def manifests(self, manifest: Manifest | str | None = None, *, namespace: str | None = None) -> Answer:
        """The space of each manifest, or one manifest in full."""
        return self._run("manifests", manifest, namespace=namespace)

    def list(
        self,
        *,
        manifest: Manifest | str | None = None,
        namespace: str | None = None,
        pinned: bool = False,
        sort: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> Answer:
        """A page of stored prefixes. Pass its "next" as `after` until that is None.

        With `sort="uses"` or `"reuse"`, the one page has the hottest, shared prefixes included.
        """
        return self._run(
            "list", manifest=manifest, namespace=namespace, pinned=pinned, sort=sort, limit=limit, after=after
        )

    def clients(self, *, namespace: str | None = None) -> Answer:
        """Each client's connections and counters."""
        return self._run("clients", namespace=namespace)

    def config(self) -> Answer:
        """The settings, and where each came from."""
        return self._run("config")

    def pin(
        self, prefix_id: str, *, max_tokens: int | None = None, duration: float | str | None = None
    ) -> Answer:
        """Keeps a prefix from eviction and expiry: for good, or for `duration`, in seconds or like "7d"."""
        return self._run("pin", prefix_id, max_tokens=max_tokens, **{"for": _duration("duration", duration)})

    def unpin(self, prefix_id: str) -> Answer:
        """Removes a prefix's pins."""
        return self._run("unpin", prefix_id)

    def evict(
        self, prefix_id: str | None = None, *, writer: str | None = None, local: bool = False
    ) -> Answer:
        """Removes a prefix and what follows, or what one client stored: fleet-wide, unless `local`."""
        return self._run("evict", prefix_id, writer=writer, local=local)

    def clear(
        self,
        *,
        all: bool = False,
        salt: str | None = None,
        manifest: Manifest | str | None = None,
        namespace: str | None = None,
        local: bool = False,
    ) -> Answer:
        """Removes all that matches for good, pinned or not: from the bucket too, unless `local`."""
        return self._run("clear", all=all, salt=salt, manifest=manifest, namespace=namespace, local=local)

    def gc(self, *, max_size: int | str | None = None) -> Answer:
        """Deletes cleared objects from the bucket, and the coldest beyond `max_size`, such as "2T"."""
        return self._run("gc", max_size=max_size)

    def verify(self) -> Answer:
        """Checks every file's checksums, and drops those that fail."""
        return self._run("verify")

    def flush(self) -> Answer:
        """Syncs everything to the disk."""
        return self._run("flush")

    def snapshot(self, directory: _checks.PathLike) -> Answer:
        """Copies the store into a missing or empty directory."""
        return self._run("snapshot", str(Path(_checks.path("directory", directory)).absolute()))

    def set(self, key: str, value: str | float) -> Answer:
        """Changes a setting, such as "capacity", until the next reload or restart."""
        return self._run("set", key, value)

    def reload(self) -> Answer:
        """Reads the config file again."""
        return self._run("reload")

    def drain(self) -> Answer:
        """Refuses new puts, and keeps serving reads."""
        return self._run("drain")

    def resume(self) -> Answer:
        """Takes puts again."""
        return self._run("resume")

    def shutdown(self) -> Answer:
        """Syncs and stops the daemon, after it has answered."""
        return self._run("shutdown")

    def _run(self, command: str, *arguments: object, **flags: object) -> Answer:
        words = [_word(argument) for argument in arguments if argument is not None]
        for word in words:
            if word.startswith("--"):  # the daemon would take it for a flag, quoted or not
                raise _checks.invalid(f"an argument of {command}", word, "one that doesn't start with --")
        for name, value in flags.items():
            flag = "--" + name.replace("_", "-")
            if value is not None and value is not False:
                words.append(flag if value is True else f"{flag}={_word(value)}")
        line = _native.admin_command(shlex.join([command, *words]), self._socket, self._timeout_ms)
        try:
            answer: Answer = json.loads(line)
        except ValueError as error:
            raise Error(f"the answer to {command} isn't JSON: {error}", ErrorCode.PROTOCOL) from None
        if answer.get("ok") is not True:
            raise error_of(str(answer.get("code")), str(answer.get("error", f"{command} failed")))
        return answer


def _duration(name: str, time: float | str | None) -> str | None:
    return time if time is None or isinstance(time, str) else f"{_checks.milliseconds(name, time)}ms"


def _word(value: object) -> str:
    return value.id if isinstance(value, Manifest) else _checks.text("an argument", str(value))
