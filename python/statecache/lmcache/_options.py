"""The plug-ins' options."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from .. import _checks
from .._errors import InvalidArgumentError
from .._options import Options

_UNKEYED = {"lora": "a LoRA adapter", "media_uuid": "media that a UUID names", "cache_salt": "a cache_salt"}


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


@dataclass(frozen=True)
class PluginOptions(Options):
    # LMCache passes recurrent state in the shape of keys and values, so only the user can tell them apart.
    attention_models: Sequence[str] = ()
    # A storage plug-in sees no request, so only the user can tell that none has what LMCache's keys lack.
    requests_without: Sequence[str] = ()

    def __post_init__(self) -> None:
        models = self.attention_models
        if not _is_list_of_text(models):
            raise _checks.invalid("attention_models", models, "a list of model names")
        if not _is_list_of_text(self.requests_without) or not _UNKEYED.keys() >= set(self.requests_without):
            raise _checks.invalid(
                "requests_without", self.requests_without, f"a list of {', '.join(_UNKEYED)}"
            )
        if self.storage and not models:
            raise InvalidArgumentError(
                "storage needs attention_models, the names of the models that it may convert: "
                "LMCache doesn't say which state is recurrent, and converting that would corrupt it"
            )

    def require_identity(self, unkeyed: Sequence[str]) -> None:
        """Raises unless the options say all that LMCache's keys don't. `unkeyed` is what this mode's lack."""
        causes = []
        if self.weights is None:
            causes.append(
                "LMCache knows a model only by its name, so set weights to a text that changes whenever the "
                "weights, their config or the engine's cache layout do"
            )
        if missing := [_UNKEYED[name] for name in unkeyed if name not in self.requests_without]:
            causes.append(
                f"LMCache's keys can't tell apart requests with {' or '.join(missing)}, and those would get "
                f"each other's state. If no request has any, set requests_without to {json.dumps(unkeyed)}; "
                "otherwise use the connector statecache.vllm in place of LMCache"
            )
        if causes:
            raise InvalidArgumentError(". Also, ".join(causes))
