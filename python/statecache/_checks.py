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


def milliseconds(name: str, seconds: object) -> int:
    """Anything longer than a year, infinity included, is a year."""
    if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise invalid(name, seconds, "0 or more seconds")
    return math.ceil(min(float(seconds), MAX_SECONDS) * 1000)


def timeout(seconds: float | None) -> int | None:
    return None if seconds is None else milliseconds("timeout", seconds)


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
