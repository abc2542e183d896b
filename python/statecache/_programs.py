"""The daemon and the CLI that come with the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import _native


def program_path(name: str) -> Path:
    return Path(_native.__file__).with_name("bin") / name


def _become(name: str) -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program_path(name), [name, *sys.argv[1:]])


def run_cli() -> NoReturn:
    _become("statecache")


def run_daemon() -> NoReturn:
    _become("statecached")
