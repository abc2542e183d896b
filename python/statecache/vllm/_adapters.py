"""Which weights vLLM has for each LoRA adapter.

vLLM loads an adapter by its id, at times of its own choosing, and keys its prefix cache by the adapter's name
and path. So neither says which files it read.
"""

import contextlib
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._digests import digest_of_files, stamp_of_files
from .._guard import log
from .._model_files import changed_since, directory_of, is_local, stamp_of_links

_MAX_REMEMBERED = 65536


def _files(path: str) -> list[Path]:
    return sorted(directory_of(path).glob("adapter_*"))


def _stamp(path: str) -> list[object] | None:
    try:
        files = _files(path)
        return stamp_of_files(files) + stamp_of_links(files) or None
    except (OSError, ValueError):
        return None


def digest_of_adapter(path: str) -> str | None:
    """Of the files that are there now."""
    try:
        return digest_of_files(_files(path))
    except (OSError, ValueError):
        return None


class Adapter:
    """What vLLM has under one id, from one load to the next. Threads may share it."""

    def __init__(self, lora: Any) -> None:
        self.path: str = lora.lora_path
        self.token = secrets.token_hex(16)
        self.stamp = _stamp(self.path)
        self._name = lora.lora_name
        self._digest: str | None = None
        self._is_certain = True
        if self.stamp is None:
            self.doubt("its files can't be read")

    def digest(self) -> str | None:
        """None once it isn't certain. vLLM may read the files again at any step, so ask before each use."""
        if self._is_certain and self._digest is None:
            self._digest = digest_of_adapter(self.path)
        if self._is_certain and _stamp(self.path) != self.stamp:
            self.doubt("its files changed after vLLM loaded it")
        return self._digest if self._is_certain else None

    def doubt(self, reason: str) -> None:
        if self._is_certain:
            self._is_certain = False
            log.warning("statecache: LoRA %r isn't cached until it is loaded again: %s", self._name, reason)

    def is_like(self, other: "Adapter") -> bool:
        return self._is_certain and other._is_certain and self.stamp == other.stamp


class Adapters:
    """Threads may share it."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns = started_ns
        self._lock = threading.Lock()
        self._by_id: dict[int, Adapter] = {}
        # By name and path, the first adapter whose pages vLLM's own cache may have under them.
        self._first_named: dict[tuple[str, str], Adapter] = {}

    def used_by(self, lora: Any) -> tuple[Adapter, bool]:
        """A request's adapter, and whether vLLM's own cache could hand it another one's pages."""
        with self._lock:
            adapter = self._by_id.get(lora.lora_int_id)
            if adapter is None:
                adapter = Adapter(lora)
                if self._may_be_newer(lora.lora_path):
                    adapter.doubt("its files are newer than the engine, and it wasn't added with add_lora")
                adapter = self._remember(lora, adapter)
            elif adapter.path != lora.lora_path:
                adapter.doubt("its id is used for another path too")
            name = (lora.lora_name, lora.lora_path)
            if len(self._first_named) < _MAX_REMEMBERED:
                self._first_named.setdefault(name, adapter)
            return adapter, self._first_named.get(name) is not adapter

    @contextlib.contextmanager
    def loading(self, lora: Any, paths_in_use: set[str]) -> Iterator[None]:
        """Around vLLM's add_lora. `paths_in_use` are those of the unfinished requests that have its id."""
        # A hub's files aren't there until vLLM has fetched them, and never change.
        before = Adapter(lora) if is_local(lora.lora_path) else None
        yield
        adapter = before or Adapter(lora)
        with self._lock:
            earlier = self._by_id.get(lora.lora_int_id)
            if earlier is not None and earlier.is_like(adapter):
                return
            if earlier is not None:
                earlier.doubt("other files were loaded under its id")
                if not lora.load_inplace:
                    return  # vLLM keeps what it has, if it still has it
            if paths_in_use - {lora.lora_path}:
                adapter.doubt("requests for another path still use its id")
            self._remember(lora, adapter)

    def remove(self, lora_id: int, *, is_in_use: bool) -> None:
        """vLLM loads the adapter again for a request that still uses it."""
        with self._lock:
            if not is_in_use:
                self._by_id.pop(lora_id, None)

    def _remember(self, lora: Any, adapter: Adapter) -> Adapter:
        if len(self._by_id) >= _MAX_REMEMBERED:
            adapter.doubt(f"the engine has had more than {_MAX_REMEMBERED} adapters")
            return adapter
        first = self._first_named.get((lora.lora_name, lora.lora_path))
        # The same files loaded again keep their pages in vLLM's own cache.
        self._by_id[lora.lora_int_id] = first if first is not None and first.is_like(adapter) else adapter
        return self._by_id[lora.lora_int_id]

    def _may_be_newer(self, path: str) -> bool:
        try:
            return is_local(path) and changed_since(_files(path), self._started_ns) is not None
        except OSError:
            return True
