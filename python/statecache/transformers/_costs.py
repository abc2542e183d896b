"""Estimates whether a restore beats computing, from what this process has measured."""

import math

_READ_SETUP_S = 0.001
_USUAL_READ_BYTES_PER_S = 1e9
_MEASURED_TOKENS = 16  # fewer say more about a forward pass's overhead than about a token's cost
_MEASURED_BYTES = 64 << 10


def _blend(old: float, new: float, weight: float) -> float:
    return old + weight * (new - old)


class Costs:
    """Threads may share it: a race loses a measurement and nothing else."""

    def __init__(self, forward_s: float, resumes_stepwise: bool) -> None:
        self.forward_s = forward_s
        self._resumes_stepwise = resumes_stepwise
        self._token_s: float | None = None
        self._byte_s = 1 / _USUAL_READ_BYTES_PER_S

    @property
    def token_s(self) -> float:
        # Until a prefill has been timed, a guess that favours the cache.
        return self.forward_s / 8 if self._token_s is None else self._token_s

    def prefill_s(self, tokens: int) -> float:
        return self.forward_s + tokens * self.token_s

    def resume_s(self, tokens: int) -> float:
        return tokens * self.forward_s if self._resumes_stepwise else self.prefill_s(tokens)

    def read_s(self, size: int) -> float:
        return _READ_SETUP_S + size * self._byte_s

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= _MEASURED_TOKENS:
            token_s = max(seconds - self.forward_s, seconds / 4) / tokens
            self._token_s = token_s if self._token_s is None else _blend(self._token_s, token_s, 0.5)

    def note_read(self, size: int, seconds: float) -> None:
        if size >= _MEASURED_BYTES:
            self._byte_s = _blend(self._byte_s, max(seconds - _READ_SETUP_S, seconds / 4) / size, 0.5)

    def note_skipped_read(self) -> None:
        """Forgets a slow spell bit by bit, or no read would ever show that it has ended."""
        usual = 1 / _USUAL_READ_BYTES_PER_S
        if self._byte_s > usual:
            self._byte_s = math.exp(_blend(math.log(self._byte_s), math.log(usual), 0.1))
