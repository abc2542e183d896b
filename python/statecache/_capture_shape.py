"""The geometry of a generation request, and the shapes of tensors observed during it."""

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from . import _checks, _native
from ._values import Word, axis_fields, axis_spelling


class CapturePhase(Word):
    """Prediction 0 is the prefill; decode steps are 1 to max_predictions - 1."""

    PREFILL = enum.auto()
    DECODE = enum.auto()


def _checked_axes(name: str, axes: object) -> list[object]:
    point = _native.respell_point(_checks.to_json("the point", {"name": name, "axes": axes}))
    return list(json.loads(point)["axes"])


@dataclass(frozen=True)
class ObservationAxis:
    """One axis of an observed tensor. Each `kind` has a class method that makes it."""

    kind: str = "unknown"
    n: int | None = None

    def __post_init__(self) -> None:
        kind, n = axis_fields(_checked_axes("axis", [self])[0])
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "n", n)

    @classmethod
    def known(cls, n: int) -> Self:
        """Always n."""
        return cls("known", n)

    @classmethod
    def batch(cls) -> Self:
        """The request's batch."""
        return cls("batch")

    @classmethod
    def sequence(cls) -> Self:
        """prompt_tokens in the prefill, and 1 in a decode step."""
        return cls("sequence")

    @classmethod
    def token_rows(cls) -> Self:
        """batch x sequence."""
        return cls("token_rows")

    @classmethod
    def context(cls) -> Self:
        """prompt_tokens + prediction."""
        return cls("context")

    @classmethod
    def unknown(cls) -> Self:
        """Any extent."""
        return cls("unknown")

    def to_json(self) -> str:
        """The axis as JSON text."""
        return _checks.to_json("the axis", axis_spelling(self.kind, self.n))


@dataclass(frozen=True, init=False)
class ObservationPoint:
    """A tensor's name and, if its rank is known, its axes. An axis may be a word or a number."""

    name: str
    axes: tuple[ObservationAxis, ...] | None

    def __init__(self, name: str, axes: Sequence[ObservationAxis | str | int] | None = None) -> None:
        checked = tuple(ObservationAxis(*axis_fields(axis)) for axis in _checked_axes(name, axes or []))
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "axes", None if axes is None else checked)

    def to_json(self) -> str:
        """The point as JSON text."""
        axes = {} if self.axes is None else {"axes": self.axes}
        return _checks.to_json("the point", {"name": self.name, **axes})


@dataclass(frozen=True)
class CaptureRequestShape:
    """A request's batch, prompt length and greatest number of predictions. All must be positive."""

    batch: int = 1
    prompt_tokens: int = 1
    max_predictions: int = 1

    def __post_init__(self) -> None:
        for name in ("batch", "prompt_tokens", "max_predictions"):
            object.__setattr__(self, name, _checks.count(name, getattr(self, name)))
        _native.validate_request(request_fields(self))

    def resolve(
        self, point: ObservationPoint, phase: CapturePhase | str, prediction: int
    ) -> tuple[int, ...] | None:
        """The point's shape at that prediction, or None if an axis is unknown."""
        shape = _native.resolve(request_fields(self), *_observation(point, phase, prediction))
        return None if shape is None else tuple(shape)

    def validate_actual(
        self, point: ObservationPoint, phase: CapturePhase | str, prediction: int, actual: Sequence[int]
    ) -> None:
        """Raises `CaptureError` unless the shape has the point's rank, and every extent that is known."""
        shape = [_checks.count("an extent", extent) for extent in _checks.items("actual", actual)]
        _native.validate_actual(request_fields(self), *_observation(point, phase, prediction), shape)


def _observation(point: ObservationPoint, phase: str, prediction: int) -> tuple[str, str, int]:
    return (
        _checks.instance("point", point, ObservationPoint).to_json(),
        _checks.to_json("phase", phase),
        _checks.count("prediction", prediction),
    )


def request_fields(request: CaptureRequestShape) -> tuple[int, int, int]:
    _checks.instance("request", request, CaptureRequestShape)
    return request.batch, request.prompt_tokens, request.max_predictions
