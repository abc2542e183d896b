"""Times the prefill of an engine that computes many requests in each step."""

import time

from ._outcome import MIN_TIMED_TOKENS

# A step is taken for a prefill if at most one of this many tokens is a reply's.
_TOKENS_PER_DECODED = 8


class PrefillTimer:
    """For the scheduler's thread. Steps may overlap, but they end in order."""

    def __init__(self) -> None:
        self._is_warm = False
        self._last_end = 0.0
        self._tokens = 0
        self._seconds = 0.0

    def note_end(self, began: float, tokens: int, decoded: int) -> None:
        """Of a step that was scheduled at that time.monotonic(). `decoded` of its tokens were of replies."""
        now = time.monotonic()
        seconds, self._last_end = now - max(began, self._last_end), now
        if tokens < max(MIN_TIMED_TOKENS, decoded * _TOKENS_PER_DECODED):
            return
        # The first prefill also loads kernels and fills the allocator.
        if self._is_warm:
            self._tokens += tokens
            self._seconds += seconds
        self._is_warm = True

    def take(self) -> tuple[int, float]:
        """The tokens and the seconds since the last call. The daemon wants only their ratio, so any
        request's outcome may carry them."""
        timed, self._tokens, self._seconds = (self._tokens, self._seconds), 0, 0.0
        return timed
