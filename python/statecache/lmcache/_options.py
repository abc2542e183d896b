"""The plug-ins' options."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import _checks
from .._errors import InvalidArgumentError
from .._options import Options


@dataclass(frozen=True)
class PluginOptions(Options):
    # LMCache passes recurrent state in the shape of keys and values, so only the user can tell them apart.
    attention_models: Sequence[str] = ()

    def __post_init__(self) -> None:
        models = self.attention_models
        if not isinstance(models, list | tuple) or not all(isinstance(model, str) for model in models):
            raise _checks.invalid("attention_models", models, "a list of model names")
        if self.storage and not models:
            raise InvalidArgumentError(
                "storage needs attention_models, the names of the models that it may convert: "
                "LMCache doesn't say which state is recurrent, and converting that would corrupt it"
            )
