"""The value types of a manifest. They are immutable and hashable, and may stand in a manifest's dict."""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from . import _checks, _native


class Word(enum.StrEnum):
    """A word from a fixed list, in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        for member in cls:
            if isinstance(value, str) and member.value == value.lower():
                return member
        raise _checks.invalid(cls.__name__, value, "one of " + ", ".join(cls))


class DType(Word):
    """An element type. U8 carries whatever an engine has packed already, such as fp8."""

    F64 = enum.auto()
    F32 = enum.auto()
    F16 = enum.auto()
    BF16 = enum.auto()
    I32 = enum.auto()
    U32 = enum.auto()
    I64 = enum.auto()
    U8 = enum.auto()


class Role(Word):
    """KEY, VALUE and ROWS grow with the prefix. STATE is saved whole, at checkpoints."""

    KEY = enum.auto()
    VALUE = enum.auto()
    ROWS = enum.auto()
    STATE = enum.auto()


class KvStorage(Word):
    """How rows are stored where no cache type applies: as given, or rounded to f16."""

    EXACT = enum.auto()
    F16 = enum.auto()


class Transform(Word):
    """What was done to a segment's values before they were quantized."""

    NONE = enum.auto()
    ROTATED = enum.auto()
    CENTERED = enum.auto()


class CacheQuantType(Word):
    """One of ggml's nine cache types, widest first."""

    F32 = enum.auto()
    F16 = enum.auto()
    BF16 = enum.auto()
    Q8_0 = enum.auto()
    Q5_1 = enum.auto()
    Q5_0 = enum.auto()
    Q4_1 = enum.auto()
    Q4_0 = enum.auto()
    IQ4_NL = enum.auto()

    @classmethod
    def _missing_(cls, value: object) -> Self:
        return cls(json.loads(_native.respell_cache_type(_checks.to_json("the cache type", value))))

    @classmethod
    def from_u8(cls, number: int) -> Self:
        """The type with that number on disk and on the wire."""
        return list(cls)[_checks.count("number", number, len(cls) - 1)]

    def to_u8(self) -> int:
        """The type's number on disk and on the wire."""
        return _native.cache_type_fields(self.value)[0]

    def next(self) -> Self:
        """The next narrower type, or after the last the first."""
        return self.from_u8((self.to_u8() + 1) % len(type(self)))

    def prev(self) -> Self:
        """The next wider type, or before the first the last."""
        return self.from_u8((self.to_u8() - 1) % len(type(self)))

    @property
    def group_values(self) -> int:
        """The values that are stored together: 1 for the float types, else 32."""
        return _native.cache_type_fields(self.value)[1]

    @property
    def group_bytes(self) -> int:
        """The stored size of one group."""
        return _native.cache_type_fields(self.value)[2]

    def row_bytes(self, values: int) -> int:
        """The stored size of a row, padded to whole groups."""
        return -(-_checks.count("values", values) // self.group_values) * self.group_bytes


def axis_spelling(kind: str, n: int | None) -> object:
    return kind if n is None else {_checks.text("kind", kind): n}


def axis_fields(spelling: Any) -> tuple[str, int | None]:
    return (spelling, None) if isinstance(spelling, str) else next(iter(spelling.items()))


@dataclass(frozen=True)
class StateTensorDimension:
    """One axis of a stored tensor. Each `kind` has a class method that makes it."""

    kind: str = "scalar"
    n: int | None = None

    def __post_init__(self) -> None:
        kind, n = axis_fields(json.loads(_native.respell_dimension(self.to_json())))
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "n", n)

    @classmethod
    def batch(cls) -> Self:
        """The manifest's batch."""
        return cls("batch")

    @classmethod
    def prefix_tokens(cls) -> Self:
        """The prefix's length."""
        return cls("prefix_tokens")

    @classmethod
    def prefix_tokens_div(cls, n: int) -> Self:
        """The prefix's length // n."""
        return cls("prefix_tokens_div", n)

    @classmethod
    def prefix_tokens_rem(cls, n: int) -> Self:
        """The prefix's length % n."""
        return cls("prefix_tokens_rem", n)

    @classmethod
    def fixed(cls, n: int) -> Self:
        """Always n."""
        return cls("fixed", n)

    @classmethod
    def scalar(cls) -> Self:
        """The sole axis of a single value."""
        return cls("scalar")

    def extent(self, batch: int, tokens: int) -> int:
        """The extent at that batch size and prefix length."""
        batch = _checks.count("batch", batch, _checks.MAX_UINT32)
        return _native.extent(self.to_json(), batch, _checks.count("tokens", tokens))

    def to_json(self) -> str:
        """As a manifest spells it."""
        return _checks.to_json("the axis", axis_spelling(self.kind, self.n))

    def __str__(self) -> str:
        return self.kind if self.n is None else f"{self.kind}({self.n})"


@dataclass(frozen=True)
class LinearFormats:
    """The formats that a linear layer ran in, such as "bf16", "fp8/token" or "nvfp4/g16"."""

    weight: str = "bf16"
    activation: str = "bf16"

    def __post_init__(self) -> None:
        for name, spelling in json.loads(_native.respell_formats(self.to_json())).items():
            object.__setattr__(self, name, spelling)

    def to_json(self) -> str:
        """As a manifest spells it."""
        return _checks.to_json("the formats", {"weight": self.weight, "activation": self.activation})


class ServePrecision:
    """The formats that an engine's linear layers ran in: "declared", or {"policy": ...} as in a manifest."""

    def __init__(self, source: str | Mapping[str, Any] = "declared") -> None:
        self._native = _native.Precision.parse(_checks.to_json("the precision", source))
        self._json = self._native.to_json()

    @property
    def policy(self) -> dict[str, Any] | None:
        """Its `tier`, `caps` and `engine` rules, or None for "declared"."""
        spelling = json.loads(self._json)
        return None if isinstance(spelling, str) else dict(spelling["policy"])

    def formats_for(self, module: str) -> LinearFormats | None:
        """The formats of the first rule that matches the module's name, if any does."""
        formats = self._native.formats_for(_checks.text("module", module))
        return None if formats is None else LinearFormats(**json.loads(formats))

    def to_json(self) -> str:
        """As a manifest spells it."""
        return self._json

    def __eq__(self, other: object) -> bool:
        return self._json == other._json if isinstance(other, ServePrecision) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._json)

    def __reduce__(self) -> tuple[type[Self], tuple[object]]:
        return type(self), (json.loads(self._json),)

    def __repr__(self) -> str:
        return f"ServePrecision({json.loads(self._json)!r})"
