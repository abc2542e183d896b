"""Checks arguments, so that each mistake gets an error that names it."""

import json
import math
import numbers
import operator
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from ._errors import InvalidArgumentError

MAX_UINT32 = 2**32 - 1
MAX_UINT64 = 2**64 - 1
MAX_SECONDS = 365 * 24 * 3600
MAX_TIME_TO_LIVE_SECONDS = 100 * MAX_SECONDS

PathLike = str | os.PathLike[str]
T = TypeVar("T")


def invalid(name: str, value: object, expected: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {reprlib.repr(value)}, expected {expected}")


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise invalid(name, value, f"a {kind.__name__}")
    return value


def items(name: str, value: Iterable[T]) -> list[T]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(name, value, "a list")
    return list(value)


def count(name: str, value: Any, maximum: int = MAX_UINT64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if not 0 <= number <= maximum:
        raise invalid(name, value, f"an integer from 0 to {maximum}")
    return number


def milliseconds(name: str, time: object) -> int:
    """Anything longer than a year, infinity included, is a year."""
    return math.ceil(min(seconds(name, time), MAX_SECONDS) * 1000)


def timeout(seconds: float | None) -> int | None:
    return None if seconds is None else milliseconds("timeout", seconds)


def time_to_live(seconds: object, name: str = "time_to_live") -> int:
    """In milliseconds, and 0 for None."""
    if seconds is None:
        return 0
    number: Any = seconds
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, numbers.Real)
        or not 0 < number <= MAX_TIME_TO_LIVE_SECONDS
    ):
        raise invalid(name, seconds, "seconds above 0, up to 100 years")
    return math.ceil(float(seconds) * 1000)


def seconds(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise invalid(name, value, "0 or more seconds")
    return float(value)


def text(name: str, value: object) -> str:
    checked = instance(name, value, str)
    try:
        checked.encode()
    except UnicodeEncodeError:
        raise invalid(name, value, "valid Unicode") from None
    return checked


def octets(name: str, value: object) -> bytes:
    return bytes(value) if isinstance(value, bytes | bytearray) else text(name, value).encode()


def path(name: str, value: PathLike) -> str:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeEncodeError):
        raise invalid(name, value, "a path") from None
    if not encoded or b"\0" in encoded:
        raise invalid(name, value, "a path that isn't empty and has no NUL")
    return os.fsdecode(encoded)


def optional_path(name: str, value: PathLike | None) -> bytes:
    """Empty for None."""
    return b"" if value is None else os.fsencode(path(name, value))


def to_json(name: str, value: object) -> str:
    """Takes the package's own values, and numpy's integers, anywhere within."""

    def plain(part: Any) -> object:
        if isinstance(part, np.integer):
            return int(part)
        if isinstance(part, Mapping):
            return dict(part)
        if hasattr(part, "to_json"):
            return json.loads(part.to_json())
        raise TypeError(f"it holds {reprlib.repr(part)}")

    try:
        return json.dumps(value, default=plain, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} can't be written as JSON: {error}") from None
