"""Manifests: who computed the state, what its tensors look like and how they are stored."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from . import _checks, _native
from ._capture_shape import CaptureRequestShape, request_fields
from ._errors import Error, InvalidArgumentError, error_of
from ._values import CacheQuantType, DType, KvStorage, Role, ServePrecision, StateTensorDimension, axis_fields

# More than the parser takes, even as UTF-16, so that it is the one to refuse a longer file.
_MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class TensorSpec:
    """One tensor, with `layers` expanded and the storage rules applied."""

    name: str
    role: Role
    dtype: DType
    shape: tuple[StateTensorDimension, ...]
    store: CacheQuantType | None  # None: exact. Under max_error, the smallest type that may be chosen
    allows_overflow: bool  # under KvStorage.F16, where a finite value may become infinite
    window: int  # W of sliding attention; 0 for none
    optional: bool  # a state tensor that a checkpoint may leave out
    due_at_tokens: int  # a state tensor that exists only from this prefix length on
    transform: bool
    max_error: float  # the bound on each segment's relative RMS error; 0 for none

    @property
    def token_axis(self) -> int | None:
        """The axis along which rows are added, or None for a state tensor."""
        if self.role == Role.STATE:
            return None
        return next(index for index, axis in enumerate(self.shape) if axis.kind.startswith("prefix_tokens"))


class PayloadSize(NamedTuple):
    """Tensor payload before and after quantization."""

    raw_bytes: int
    stored_bytes: int


class TopologyPlace(NamedTuple):
    """A process's place along one axis of parallelism."""

    size: int
    rank: int


@dataclass(frozen=True)
class ManifestIdentity:
    """Who computed the state. `engine` and `adapter` are empty for none."""

    weights: str
    engine: str
    adapter: str
    precision: ServePrecision
    topology: Mapping[str, TopologyPlace]
    extra: Mapping[str, str]


@dataclass(frozen=True)
class ManifestStorage:
    """The `storage` section as declared. `TensorSpec.store` is what it comes to for a tensor."""

    kv_storage: KvStorage
    cache_type_k: CacheQuantType | None
    cache_type_v: CacheQuantType | None
    transform: bool
    max_error: float  # 0 for none


class ManifestDifference(NamedTuple):
    """A field such as "identity.weights", and both values as JSON text: empty where it is absent."""

    field: str
    left: str
    right: str


def cache_type_of(name: str | None) -> CacheQuantType | None:
    return CacheQuantType(name) if name else None


class Manifest:
    """An immutable manifest, from a dict or from JSON text. Those with one id are equal, and share state."""

    def __init__(self, source: Mapping[str, Any] | str | bytes) -> None:
        if isinstance(source, Mapping):
            source = _checks.to_json("the manifest", source)
        elif not isinstance(source, str | bytes):
            raise _checks.invalid("the manifest", source, "a dict or JSON text; Manifest.load reads a file")
        self._native = _native.Manifest.parse(_checks.octets("the manifest", source))
        self._id = self._native.id()
        self._fields: dict[str, Any] = json.loads(self._native.to_json())
        del self._fields["tensors"]
        self._tensors: tuple[TensorSpec, ...] | None = None

    @classmethod
    def load(cls, path: _checks.PathLike) -> Self:
        """Reads a JSON file."""
        name = _checks.path("path", path)
        try:
            with Path(name).open("rb") as file:
                return cls(file.read(_MAX_FILE_BYTES))
        except OSError as error:
            raise InvalidArgumentError(f"can't read the manifest {name!r}: {error.strerror}") from error
        except Error as error:
            raise error_of(error.code, f"{name!r}: {error}") from None

    @property
    def id(self) -> str:
        """64 hex digits that cover everything but the label, whatever the spelling."""
        return self._id

    @property
    def label(self) -> str:
        """A name for people; empty for none."""
        return str(self._fields.get("label", ""))

    @property
    def batch(self) -> int:
        """The sequences in one prompt."""
        return int(self._fields["batch"])

    @property
    def block_tokens(self) -> int:
        """The tokens in a stored block."""
        return int(self._fields["block_tokens"])

    @property
    def identity(self) -> ManifestIdentity:
        """Who computed the state."""
        fields = self._fields["identity"]
        return ManifestIdentity(
            fields["weights"],
            fields.get("engine", ""),
            fields.get("adapter", ""),
            ServePrecision(fields["precision"]),
            {axis: TopologyPlace(**place) for axis, place in fields["topology"].items()},
            dict(fields["extra"]),
        )

    @property
    def storage(self) -> ManifestStorage:
        """The `storage` section."""
        fields = self._fields["storage"]
        return ManifestStorage(
            KvStorage(fields["kv_storage"]),
            cache_type_of(fields.get("cache_type_k")),
            cache_type_of(fields.get("cache_type_v")),
            fields.get("transform", False),
            fields.get("max_error", 0.0),
        )

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """In the order of their names, where layer 2 comes before layer 10."""
        if self._tensors is None:
            axis_of = functools.cache(lambda text: StateTensorDimension(*axis_fields(json.loads(text))))
            self._tensors = tuple(
                TensorSpec(
                    name, Role(role), DType(dtype), tuple(map(axis_of, axes)), cache_type_of(store), *rest
                )
                for name, role, dtype, axes, store, rest in self._native.tensors()
            )
        return self._tensors

    def tensor(self, name: str) -> TensorSpec:
        """The tensor of that name. The error for an unknown one names the nearest."""
        return self.tensors[self._native.find_tensor(_checks.text("name", name))]

    def shape(self, name: str, tokens: int) -> tuple[int, ...]:
        """The shape that a read of a whole prefix returns. A window has its last min(tokens, W - 1) rows."""
        return tuple(self._native.shape(_checks.text("name", name), _checks.count("tokens", tokens)))

    def size(self, tokens: int) -> PayloadSize:
        """The payload of one prefix, with every state tensor that is due."""
        return PayloadSize(*self._native.size(_checks.count("tokens", tokens)))

    def peak_size(self, request: CaptureRequestShape) -> PayloadSize:
        """The greatest sizes over the lengths that the request passes through."""
        return PayloadSize(*self._native.peak_size(request_fields(request)))

    def diff(self, other: "Manifest") -> list[ManifestDifference]:
        """What separates the two ids. Empty exactly when they are equal."""
        return [ManifestDifference(*fields) for fields in self._native.diff(native_manifest(other))]

    def to_json(self) -> str:
        """JSON text that gives the same id and label."""
        return self._native.to_json()

    def __eq__(self, other: object) -> bool:
        return self._id == other._id if isinstance(other, Manifest) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._id)

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.to_json(),)

    def __repr__(self) -> str:
        return f"<Manifest {self._id[:12]} {self.label!r}>"


def native_manifest(manifest: Manifest) -> _native.Manifest:
    return _checks.instance("manifest", manifest, Manifest)._native
