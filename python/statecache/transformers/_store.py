"""What the adapter's requests share of the daemon."""

import statecache

from .._guard import Guard


class Store(Guard):
    """Threads may share it."""

    def __init__(self, client: statecache.Client, timeout: float, max_queued_bytes: int) -> None:
        super().__init__()
        self.client = client
        self.timeout = timeout
        self.queue = statecache.CaptureQueue(client, max_bytes=max_queued_bytes)
        self.is_answering = True  # as of the latest lookup
