"""A queue of work on a device. On the CPU the work runs at once."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


class Stream:
    """For one thread at a time. Its events are torch's, or None on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = torch.get_device_module(device)
        self._stream = None if device.type == "cpu" else self._driver.Stream(device)

    def run(self, work: Callable[[], object]) -> None:
        with contextlib.ExitStack() as scopes:
            # This mode may write to tensors that were made in it or outside it.
            scopes.enter_context(torch.inference_mode())
            if self._stream:
                # Leaving a stream returns to the thread's device. If that were 0, it would get a context.
                scopes.enter_context(self._driver.device(self._device.index))
                scopes.enter_context(self._driver.stream(self._stream))
            work()

    def record(self) -> Any:
        return self._stream and self._stream.record_event()

    def wait(self, event: Any) -> None:
        """Later work on this stream comes after the event. The caller doesn't wait."""
        if self._stream and event:
            self._stream.wait_event(event)

    def synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()


def work_so_far(device: torch.device) -> Any:
    """An event after all that the calling thread has queued on that device."""
    if device.type == "cpu":
        return None
    return torch.get_device_module(device).current_stream(device.index).record_event()


def start_thread_on(device: torch.device) -> None:
    """A new thread's device is 0, and any use of that would open a context there."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device.index)
