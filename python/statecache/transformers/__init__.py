"""Shared, persistent prefix caching for a transformers model. See docs/transformers.md."""

from ._adapter import PrefixCache, Reuse, wrap
from ._bypass import BypassWarning

__all__ = ["BypassWarning", "PrefixCache", "Reuse", "wrap"]
