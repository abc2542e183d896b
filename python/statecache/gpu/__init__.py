"""Moves state between the store and a GPU. A restore sends the stored bytes, and decodes them there.

`python -m statecache.gpu` checks this machine's GPU and prints its rates.
"""

from ._transfers import Transfers

__all__ = ["Transfers"]
