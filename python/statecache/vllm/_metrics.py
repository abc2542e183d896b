"""The connector's figures, which vLLM carries from its scheduler to its log and its /metrics."""

from collections import defaultdict
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

Counts = defaultdict[str, float]

_COUNTERS = {
    "restored_tokens": "Tokens whose state was loaded from statecache.",
    "load_seconds": "Seconds that a rank spent loading from statecache, on average over the ranks.",
    "saves_dropped": "Saves that were dropped so that the engine wouldn't wait for them.",
    "saves_failed": "Saves that didn't reach statecache, or that held NaN.",
}
_DAEMON_UP = "daemon_up"


class Stats(KVConnectorStats):
    """Each counter's growth, and the daemon's latest state."""

    data: dict[str, float]

    @classmethod
    def of(cls, counts: Counts, *, is_daemon_up: bool) -> "Stats":
        return cls({**counts, _DAEMON_UP: int(is_daemon_up)})

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        for name, value in other.data.items():
            self.data[name] = value + (0 if name == _DAEMON_UP else self.data.get(name, 0))
        return self

    def reduce(self) -> dict[str, float]:
        return {f"statecache_{name}": round(value, 3) for name, value in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(
        self, config: Any, types: Any, labelnames: list[str], labels: dict[int, list[object]]
    ) -> None:
        super().__init__(config, types, labelnames, labels)

        def by_engine(kind: Any, name: str, text: str, **options: str) -> dict[int, Any]:
            metric = kind(f"vllm:statecache_{name}", text, labelnames, **options)
            return {engine: metric.labels(*values) for engine, values in labels.items()}

        self._counters = {name: by_engine(self._counter_cls, name, text) for name, text in _COUNTERS.items()}
        self._daemon_up = by_engine(
            self._gauge_cls,
            _DAEMON_UP,
            "1 if statecache answered the latest lookup.",
            multiprocess_mode="mostrecent",
        )

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            if name == _DAEMON_UP:
                self._daemon_up[engine_idx].set(value)
            else:
                self._counters[name][engine_idx].inc(value)
