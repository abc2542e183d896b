"""The files that an engine read weights from, and whether they can have changed since."""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from ._digests import digest_of_files
from ._engines import refuse
from ._guard import log

_FILE_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral", "pt", "gguf", "bitsandbytes")
_MAX_LINKS = 40
_MAX_DEPTH = 4
# An engine reads the first of these kinds that a folder has.
_WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists()


def directory_of(name: str, revision: str | None = None, cache: str | None = None) -> Path:
    """For a path or a hub's repository. It contacts no hub."""
    if is_local(name):
        return Path(name).expanduser().absolute()
    # The engine has fetched what it needs by now, which is seldom the whole repository.
    return Path(
        snapshot_download(
            name, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=["*config.json"]
        )
    )


def weight_files(place: Path, load_format: str, depth: int = _MAX_DEPTH) -> list[Path]:
    """Those of a file, or of a folder and its subfolders, with the indexes that choose among them."""
    if place.is_file():
        return [place]
    patterns = ("*.pt",) if load_format == "pt" else _WEIGHT_PATTERNS
    files = next(filter(None, (sorted(place.glob(pattern)) for pattern in patterns)), [])
    if files:
        files += sorted(place.glob("*.index.json"))
    for folder in sorted(place.iterdir()) if depth else ():
        # Publishers keep a second copy in "original", which engines don't even download.
        if folder.is_dir() and folder.name != "original" and not folder.name.startswith("."):
            files += weight_files(folder, load_format, depth - 1)
    return files


def _route(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Every folder, link and file that opening the path goes through."""
    place, rest, links = Path("/"), list(path.absolute().parts), 0
    while rest:
        part = rest.pop(0)
        if part in ("/", ".."):
            place = Path("/") if part == "/" else place.parent
            continue
        status = (place / part).lstat()
        yield place / part, status
        if not stat.S_ISLNK(status.st_mode):
            place /= part
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(f"more than {_MAX_LINKS} links lead to {str(path)!r}")
        else:
            rest[:0] = (place / part).readlink().parts


def stamp_of_links(files: Iterable[Path]) -> list[object]:
    """Changes when a link on the way to one of the files is repointed, even if it is pointed back."""
    steps = (step for file in files for step in _route(file))
    return [(path, each.st_ino, each.st_ctime_ns) for path, each in steps if stat.S_ISLNK(each.st_mode)]


def changed_since(files: Iterable[Path], time_ns: int) -> Path | None:
    """A file that was written since then, or a link or folder on the way to one that was put in place."""
    for file in files:
        folder = file.parent.resolve()
        for path, status in _route(file):
            if status.st_ctime_ns < time_ns:
                continue
            if not stat.S_ISDIR(status.st_mode):
                return path
            # Moving a folder changes its parent, and its own ctime alone. A new entry changes its mtime too,
            # which is routine in /tmp or a home folder, and not beside the weights.
            is_routine = status.st_ctime_ns == status.st_mtime_ns and path != folder
            if not is_routine and path.parent.stat().st_mtime_ns >= time_ns:
                return path
    return None


@dataclass(frozen=True)
class Checkpoint:
    """Where an engine was told to load weights from."""

    name: str  # a path, or a hub's repository
    revision: str | None
    download_dir: str | None
    load_format: str

    @property
    def holds_weights(self) -> bool:
        """Other formats make weights up, or get them from elsewhere."""
        return self.load_format in _FILE_LOADERS

    def digest(self, started_ns: int, advice: str) -> str | None:
        """Of the files that were loaded. None, with a warning, if they may not be the ones there now."""
        if not self.holds_weights:
            refuse(f"--load-format {self.load_format} by itself", advice)
        try:
            place, files = self._files()
            if not files:
                raise FileNotFoundError(f"{str(place)!r} has none")
            digest = digest_of_files(files, place.parent if place.is_file() else place)
            replaced = self._replaced(files, started_ns)
        except (OSError, ValueError) as error:
            refuse(f"weights whose files can't be read ({error})", advice)
        if replaced is None:
            return digest
        log.warning(
            "statecache: nothing is stored or restored, because %r changed while the engine started, "
            "and it isn't certain which weights it read; start it again, or %s",
            str(replaced),
            advice,
        )
        return None

    def is_unchanged_since(self, time_ns: int) -> bool:
        try:
            return self._replaced(self._files()[1], time_ns) is None
        except (OSError, ValueError):
            return False

    def commit(self) -> str | None:
        """The one that a hub's repository stands for now. Empty for a path, and None if there is none."""
        try:
            return (
                "" if is_local(self.name) else directory_of(self.name, self.revision, self.download_dir).name
            )
        except (OSError, ValueError):
            return None

    def _files(self) -> tuple[Path, list[Path]]:
        place = directory_of(self.name, self.revision, self.download_dir)
        return place, weight_files(place, self.load_format)

    def _replaced(self, files: list[Path], since_ns: int) -> Path | None:
        # The files of a hub's commit never change.
        return changed_since(files, since_ns) if is_local(self.name) else None
