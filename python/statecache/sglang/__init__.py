"""A storage back end for SGLang's HiCache, which loads it by name.

`python -m statecache.sglang` prints the flags, and docs/sglang.md explains them.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._backend import StatecacheStorage

__all__ = ["StatecacheStorage"]


def __getattr__(name: str) -> Any:
    """SGLang takes many seconds to import, and printing the flags doesn't need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _releases

    _releases.check()
    from ._backend import StatecacheStorage

    return StatecacheStorage
