"""Runs clang-tidy in parallel, and skips the files that were clean with exactly the same inputs.

A clean result is an empty file, named after the tool's version, its configuration, the compiler flags and
the content of the source and of all that it includes. The checkout's own path is no part of the name, so
checkouts share results. Run it from the repository's root.

Most of a run goes to the libraries' headers, so the sources of one target are checked in batches that parse
them once.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path.cwd()
MAX_BATCH_FILES = 20
KEEP_UNUSED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Unit:
    """A source file, and how it is compiled."""

    source: Path
    directory: Path
    compiler: str
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    clean: bool
    output: str = ""


def load_units(build_dir: Path) -> list[Unit]:
    units: dict[Path, Unit] = {}
    for entry in json.loads((build_dir / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        output = words.index("-o")
        del words[output : output + 2]
        # Warnings are the compiler's business, and WERROR shouldn't change a result's name.
        flags = tuple(word for word in words if word not in ("-c", entry["file"]) and word[:2] != "-W")
        source = Path(entry["file"]).resolve()
        units.setdefault(source, Unit(source, Path(entry["directory"]), compiler, flags))
    return list(units.values())


@functools.cache
def inputs_of(unit: Unit) -> tuple[Path, ...]:
    """The source and all that it includes. Empty if it doesn't preprocess."""
    command = [unit.compiler, *unit.flags, "-M", "-MT", "target", str(unit.source)]
    rule = subprocess.run(command, cwd=unit.directory, capture_output=True, text=True, check=False)
    if rule.returncode != 0:
        return ()
    names = re.findall(r"(?:\\.|[^\s\\])+", rule.stdout.removeprefix("target:"))
    plain_names = (re.sub(r"\\(.)", r"\1", name).replace("$$", "$") for name in names)
    return tuple(Path(os.path.normpath(unit.directory / name)) for name in plain_names)


@functools.cache
def content_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def tool_version() -> str:
    text = subprocess.run(["clang-tidy", "--version"], capture_output=True, text=True, check=True).stdout
    return "".join(line for line in text.splitlines() if "version" in line)  # the rest names this CPU


def result_name(unit: Unit) -> str:
    configs = [folder / ".clang-tidy" for folder in unit.source.parents if folder.is_relative_to(ROOT)]
    files = [Path(__file__).resolve(), *filter(Path.exists, configs), *inputs_of(unit)]
    lines = [tool_version(), *unit.flags, *(f"{path} {content_digest(path)}" for path in files)]
    return hashlib.sha256("\n".join(lines).replace(str(ROOT), ".").encode()).hexdigest()


def local_names(source: Path) -> set[str]:
    """About the names that a source defines for itself. A miss only costs time."""
    text = source.read_text()
    local = "".join(re.findall(r"^namespace \{$(.*?)^\}  // namespace$", text, re.MULTILINE | re.DOTALL))
    named = re.findall(
        r"^(?:class|struct|enum class|enum|using) (?!namespace|enum)(?:\w+::)*(\w+)", local, re.MULTILINE
    )
    declared = re.findall(
        r"^(?!TEST|INSTANTIATE|using|static_assert)\w[^=(\n]*?(\w+)(?:\[\])?(?:\(| =)", local, re.MULTILINE
    )
    return {*named, *declared, *re.findall(r"^(?:int )?(main)\(", text, re.MULTILINE)}


def batches_of(units: list[Unit]) -> list[list[Unit]]:
    """Groups units that are compiled alike and can share one translation unit."""
    batches: list[tuple[list[Unit], set[str]]] = []
    for unit in units:
        names = local_names(unit.source)
        for members, taken in batches:
            if members[0].flags == unit.flags and len(members) < MAX_BATCH_FILES and not names & taken:
                members.append(unit)
                taken |= names
                break
        else:
            batches.append(([unit], names))
    return sorted((members for members, _ in batches), key=len, reverse=True)


def run_tidy(batch: list[Unit]) -> subprocess.CompletedProcess[str]:
    # A filter on the checkout's path keeps out the headers of libraries, wherever they are installed.
    header_filter = "^" + re.sub(r"[][.*+?^$(){}|\\]", r"\\\g<0>", str(ROOT)) + "/"
    included = [word for unit in batch[:-1] for word in ("-include", str(unit.source))]
    command = ["clang-tidy", "--quiet", f"--header-filter={header_filter}", str(batch[-1].source), "--"]
    return subprocess.run([*command, *batch[0].flags, *included], capture_output=True, text=True, check=False)


def check(batch: list[Unit], cache_dir: Path) -> list[Outcome]:
    run = run_tidy(batch)
    # Sources that are fine alone may clash together.
    if len(batch) > 1 and "[clang-diagnostic-error]" in run.stdout:
        clash = next(line for line in run.stdout.splitlines() if "[clang-diagnostic-error]" in line)
        print(f"clang-tidy: splitting a batch after {clash}", flush=True)
        return check(batch[::2], cache_dir) + check(batch[1::2], cache_dir)
    if run.returncode != 0:
        noise = re.compile(r"^\d+ warnings? generated\.\n", re.MULTILINE)
        return [Outcome(clean=False, output=run.stdout + noise.sub("", run.stderr))]
    for unit in batch:
        # A file that was saved in the meantime isn't the one that the name describes.
        inputs = inputs_of(unit)
        if inputs and all(is_unchanged(path) for path in inputs if path.is_relative_to(ROOT)):
            (cache_dir / result_name(unit)).touch()
    return [Outcome(clean=True)]


def is_known_clean(unit: Unit, cache_dir: Path) -> bool:
    result = cache_dir / result_name(unit)
    if result.exists():
        result.touch()
    return result.exists()


def is_unchanged(path: Path) -> bool:
    return content_digest.__wrapped__(path) == content_digest(path)


def select(units: list[Unit], files: list[Path]) -> list[Unit]:
    """The units of the sources, and for each header one unit that includes it."""
    chosen = [unit for unit in units if unit.source in files]
    for file in files:
        if any(unit.source == file for unit in chosen):
            continue
        nearest_first = sorted(
            units if file.suffix == ".h" else [],
            key=lambda unit: (
                unit not in chosen,
                unit.source.stem != file.stem,
                unit.source.parent != file.parent,
            ),
        )
        user = next((unit for unit in nearest_first if file in inputs_of(unit)), None)
        if user is None:
            print(f"clang-tidy: skipped {os.path.relpath(file)}, which no target builds or includes")
        elif user not in chosen:
            chosen.append(user)
    return chosen


def prune(cache_dir: Path) -> None:
    for result in cache_dir.iterdir():
        if result.stat().st_mtime < time.time() - KEEP_UNUSED_SECONDS:
            result.unlink(missing_ok=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    arguments.cache_dir.mkdir(parents=True, exist_ok=True)
    files = [file.resolve() for file in arguments.files]
    units = load_units(arguments.build_dir)
    outcomes: list[Outcome] = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(inputs_of, [unit for unit in units if unit.source in files]))
        chosen = select(units, files)
        due = [unit for unit in chosen if not is_known_clean(unit, arguments.cache_dir)]
        for results in pool.map(lambda batch: check(batch, arguments.cache_dir), batches_of(due)):
            print("".join(outcome.output for outcome in results), end="", flush=True)
            outcomes += results
    prune(arguments.cache_dir)

    failed = sum(not outcome.clean for outcome in outcomes)
    print(f"clang-tidy: {len(due)} of {len(chosen)} files in {len(outcomes)} runs, {failed} with findings")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
