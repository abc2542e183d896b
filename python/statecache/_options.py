"""The options that an engine's config gives a plug-in."""

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from . import _checks
from ._client import Client
from ._errors import InvalidArgumentError


@dataclass(frozen=True)
class Options:
    address: str | None = None
    namespace: str | None = None
    name: str | None = None
    storage: Mapping[str, Any] | None = None
    weights: str | None = None
    lookup_timeout: float = 1.0
    transfer_timeout: float = 20.0
    token_file: str | None = None
    tls_ca: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], section: str = "kv_connector_extra_config") -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for key in given:
            if key not in known:
                nearest = difflib.get_close_matches(key.lower(), known, 1) or known
                raise InvalidArgumentError(f"{section} has {key!r}, expected {' or '.join(nearest)}")
        options = cls(**given)
        if options.storage is not None and not isinstance(options.storage, Mapping):
            raise _checks.invalid("storage", options.storage, "a manifest's storage section")
        return options

    def client(self) -> Client:
        return Client(
            self.address,
            namespace=self.namespace,
            name=self.name,
            lookup_timeout=self.lookup_timeout,
            transfer_timeout=self.transfer_timeout,
            token_file=self.token_file,
            tls_ca=self.tls_ca,
            tls_certificate=self.tls_certificate,
            tls_key=self.tls_key,
        )


@dataclass(frozen=True)
class ServerOptions(Options):
    """For an engine that a router may send requests to."""

    events: bool = False  # announce what the daemon holds through the engine's KV events

    def __post_init__(self) -> None:
        if not isinstance(self.events, bool):
            raise _checks.invalid("events", self.events, "true or false")
