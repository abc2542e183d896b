"""What the adapter's requests share of the daemon."""

import threading
import time

import torch

import statecache

from .._guard import Guard
from ..gpu import Transfers
from ._layout import Tensors

_READ_THREADS = 4
_transfers: dict[torch.device, Transfers] = {}
_transfers_lock = threading.Lock()


def transfers_to(device: torch.device) -> Transfers | None:
    """None for a device whose tensors go through the host. A process's models share the pinned memory."""
    if device.type != "cuda":
        return None
    with _transfers_lock:
        if device not in _transfers:
            _transfers[device] = Transfers(device)
        return _transfers[device]


class Store(Guard):
    """Threads may share it."""

    def __init__(self, client: statecache.Client, timeout: float, max_queued_bytes: int) -> None:
        super().__init__()
        self.client = client
        self.timeout = timeout
        self.queue = statecache.CaptureQueue(client, max_bytes=max_queued_bytes)
        self.is_answering = True  # as of the latest lookup

    def read(self, hit: statecache.Hit, tensors: Tensors, timeout: float) -> bool:
        """Fills tensors that may lie on several devices."""
        deadline = time.monotonic() + timeout
        for device in dict.fromkeys(tensor.device for tensor in tensors.values()):
            own = {name: tensor for name, tensor in tensors.items() if tensor.device == device}
            left = max(deadline - time.monotonic(), 1e-3)
            if transfers := transfers_to(device):
                try:
                    transfers.restore(hit, own, timeout=left)
                    continue
                except RuntimeError:  # torch's, as when there is no room for the buffers
                    self.warn_once("a restore on %s failed, so it goes through the host", device)
            hit.read(own, threads=min(_READ_THREADS, torch.get_num_threads()), timeout=left)
        return True
