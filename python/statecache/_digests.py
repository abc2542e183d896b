"""SHA-256 digests of settings and files. The slow ones are remembered for other processes."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HASH_THREADS = min(8, os.cpu_count() or 1)
_REMEMBERED_FILES = 256


def digest_of(value: object) -> str:
    def plain(other: object) -> object:
        return sorted(map(str, other)) if isinstance(other, set | frozenset) else str(other)

    def with_text_keys(part: object) -> object:
        if isinstance(part, Mapping):
            return {str(key): with_text_keys(item) for key, item in part.items()}
        return part

    text = json.dumps(with_text_keys(value), sort_keys=True, default=plain)
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def _memo_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "statecache" / "fingerprints"


def recall(key: str) -> str | None:
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        text = (_memo_directory() / key).read_text()
        if re.fullmatch("sha256:[0-9a-f]{64}", text):
            return text
    return None


def remember(key: str, digest: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        directory = _memo_directory()
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=directory, delete=False) as file:
            file.write(digest)
        Path(file.name).replace(directory / key)
        for old in sorted(directory.iterdir(), key=lambda path: path.stat().st_mtime)[:-_REMEMBERED_FILES]:
            old.unlink()


def stamp_of_files(paths: Sequence[Path]) -> list[object]:
    """Quick, and changes when a file is written or replaced."""
    files = [(path, path.stat()) for path in paths]
    return [(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in files]


def digest_of_files(paths: Sequence[Path], root: Path | None = None) -> str:
    """Covers their content, and their names within `root` or their own directory.

    Raises OSError if one changes meanwhile.
    """
    names = [path.name if root is None else str(path.relative_to(root)) for path in paths]

    def content(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stamp = stamp_of_files(paths)
    key = digest_of([stamp, names])[-64:]
    if digest := recall(key):
        return digest
    with ThreadPoolExecutor(HASH_THREADS) as pool:
        digest = digest_of(sorted(zip(names, pool.map(content, paths), strict=True)))
    if stamp_of_files(paths) != stamp:
        raise OSError("a file changed while it was hashed")
    remember(key, digest)
    return digest
