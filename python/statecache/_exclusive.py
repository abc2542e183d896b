"""Guards a native object that is for one thread at a time, in the process that made it."""

import abc
import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Generic, Protocol, Self, TypeVar

from ._errors import InvalidArgumentError


class Closable(Protocol):
    def close(self) -> None: ...


class ClosedOnExit(abc.ABC):
    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


Native = TypeVar("Native", bound=Closable)


class Exclusive(Generic[Native]):
    def __init__(self, native: Native, noun: str) -> None:
        self._native: Native | None = native
        self._noun = noun
        self._pid = os.getpid()
        # Reentrant, so that a signal handler or a finalizer can't deadlock its own thread.
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def use(self) -> Iterator[Native]:
        # Before the lock, which a fork may have left held.
        if os.getpid() != self._pid:
            raise InvalidArgumentError(f"the {self._noun} belongs to the parent of this process")
        with self._lock:
            if self._native is None:
                raise InvalidArgumentError(f"the {self._noun} is closed")
            yield self._native

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                native, self._native = self._native, None
                if native is not None:
                    native.close()
