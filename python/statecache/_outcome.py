"""What an engine made of one request, for `statecache report`."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from . import _checks
from ._guard import Guard

OutcomeFields = tuple[int, int, int, int, float, int, float]

MIN_TIMED_TOKENS = 32  # fewer say more about a forward pass's overhead than about the model's rate


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of one request's prompt. A figure that isn't known is 0."""

    request: int = 0  # as given to its lookups
    prompt_tokens: int = 0
    engine_cached_tokens: int = 0  # the first ones, which the engine's own cache had
    restored_tokens: int = 0  # those after them that came from statecache, and were used
    restore_seconds: float = 0.0
    # A prefill that the engine has timed. The daemon works out the model's rate from these.
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0


def outcome_fields(outcome: Outcome) -> OutcomeFields:
    _checks.instance("outcome", outcome, Outcome)
    return (
        _checks.count("request", outcome.request),
        _checks.count("prompt_tokens", outcome.prompt_tokens),
        _checks.count("engine_cached_tokens", outcome.engine_cached_tokens),
        _checks.count("restored_tokens", outcome.restored_tokens),
        _checks.seconds("restore_seconds", outcome.restore_seconds),
        _checks.count("prefill_tokens", outcome.prefill_tokens),
        _checks.seconds("prefill_seconds", outcome.prefill_seconds),
    )


@contextlib.contextmanager
def reporting(guard: Guard) -> Iterator[None]:
    """For code that counts inside an engine's step. A fault in it costs the figures, and never the step."""
    try:
        yield
    except Exception as error:
        guard.warn_once("requests are missing from `statecache report`: %r", error)


def new_request_number() -> int:
    """Engines seed `random`, so replicas would draw the same numbers from it."""
    return secrets.randbits(63) + 1
