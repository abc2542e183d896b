"""Whether, for how long and for whom a request's state is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from . import _checks


@dataclass(frozen=True)
class Terms:
    store: bool = True
    time_to_live: float | None = None
    user_salt: bytes = b""  # by which `statecache clear --salt` finds the state

    @classmethod
    def parse(cls, options: object, salt: str = "") -> Self:
        """From what a request gives as "statecache", which may be None. Raises InvalidArgumentError."""
        if options is None:
            options = {}
        if not isinstance(options, Mapping):
            raise _checks.invalid("statecache", options, "an object with store or time_to_live")
        for name in options:
            if name not in ("store", "time_to_live"):
                raise _checks.invalid("an option of statecache", name, "store or time_to_live")
        store, time_to_live = options.get("store", True), options.get("time_to_live")
        if not isinstance(store, bool):
            raise _checks.invalid("statecache.store", store, "true or false")
        _checks.time_to_live(time_to_live, "statecache.time_to_live")
        return cls(store, time_to_live, user_salt_of(salt))


def user_salt_of(salt: str) -> bytes:
    """JSON can give a string half of a surrogate pair."""
    return salt.encode(errors="surrogatepass")
