"""The options of the connector and the tier."""

from dataclasses import dataclass

from .. import _checks
from .._options import ServerOptions


@dataclass(frozen=True)
class EngineOptions(ServerOptions):
    max_save_share: float = 0.1  # of the engine's pool, what waiting saves may keep from other use

    def __post_init__(self) -> None:
        super().__post_init__()
        share = self.max_save_share
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
            raise _checks.invalid("max_save_share", share, "a number above 0, and at most 1")
