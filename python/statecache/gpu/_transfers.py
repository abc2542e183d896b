"""Between the store and a device: a ring of pinned buffers, two on the device, and two streams."""

import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from .. import _checks, _native
from .._hit import Hit
from .._manifest import Manifest
from .._views import Tensors
from ._check import working_kernels
from ._layout import SEGMENT_FIELDS, Layout, suits_kernels
from ._placement import ALIGNMENT, Piece, Placement, Placer, pieces_of, tokens_in_row
from ._streams import Stream, start_thread_on, work_so_far

_MAX_THREADS = 256
_MAX_BUFFER_BYTES = 1 << 30  # the kernels count a segment's values in 32 bits
_USUAL_THREADS = 8  # one reads and verifies about an eighth of what PCIe 5 carries
_DEVICE_BUFFERS = 2


@dataclass
class _Buffer:
    memory: torch.Tensor
    is_free: Any = None  # the event after the device's last use of it


@dataclass(frozen=True)
class _Read:
    """One restore's question to the daemon."""

    hit: Hit
    part: int
    tokens: range
    deadline: float | None

    def options(self, piece: Piece) -> dict[str, Any]:
        rows, per_row = piece.spans[0].rows, tokens_in_row(piece.spans[0].placement.spec)
        tokens = range(rows.start * per_row, rows.stop * per_row) if piece.is_part else self.tokens
        # A read that starts too late must still fail as a timeout.
        timeout = None if self.deadline is None else max(self.deadline - time.monotonic(), 1e-3)
        return {
            "part": self.part,
            "begin_token": tokens.start,
            "end_token": tokens.stop,
            "threads": 1,
            "timeout": timeout,
        }


class Transfers:
    """Restores to one device and saves from it. Threads may share it, and their calls take turns.

    It holds up to `threads + 2` pinned buffers of `buffer_bytes` each, and two more on the device. When a
    call returns or raises, nothing of it is still running.
    """

    def __init__(
        self,
        device: torch.device | str,
        *,
        threads: int | None = None,
        buffer_bytes: int = 32 << 20,
        use_kernels: bool | None = None,
    ) -> None:
        """By default the kernels are used on a CUDA device that passes their check."""
        self.device = torch.empty(0, device=device).device  # with its index
        threads = min(_USUAL_THREADS, len(os.sched_getaffinity(0))) if threads is None else threads
        if _checks.count("threads", threads, _MAX_THREADS) == 0:
            raise _checks.invalid("threads", threads, f"1 to {_MAX_THREADS}")
        self._buffer_bytes = (
            _checks.count("buffer_bytes", buffer_bytes, _MAX_BUFFER_BYTES) // ALIGNMENT * ALIGNMENT
        )
        use_kernels = self.device.type == "cuda" if use_kernels is None else use_kernels
        self._kernels = working_kernels(self.device) if use_kernels else None
        self._readers = ThreadPoolExecutor(threads, "statecache-read", start_thread_on, (self.device,))
        self._ring_size = threads + 2
        self._ring: list[_Buffer] = []
        self._on_device: list[_Buffer] = []
        self._copies, self._compute = Stream(self.device), Stream(self.device)
        self._lock = threading.Lock()

    @property
    def uses_kernels(self) -> bool:
        """Otherwise the CPU decodes, and torch copies."""
        return self._kernels is not None

    @property
    def pinned_bytes(self) -> int:
        """What it holds now. Buffers are added when a call first needs them."""
        return sum(len(buffer.memory) for buffer in self._ring)

    def restore(
        self,
        hit: Hit,
        tensors: Tensors,
        *,
        part: int = 0,
        begin_token: int = 0,
        end_token: int | None = None,
        on_tensor: Callable[[str, Any], object] | None = None,
        after: Any = None,
        timeout: float | None = None,
    ) -> None:
        """As `Hit.read`, for tensors on the device. They are filled in the dict's order.

        `on_tensor` gets each name and an event on the calling thread, while later tensors are on their way. A
        stream that waits for the event may use that tensor. The restore starts after the event `after`, or
        else after the work that the caller has queued. After a failure, discard all of the tensors.
        """
        part, begin, end, *_ = hit._options(part, begin_token, end_token, 1, timeout)
        if not hit.tokens or begin > end:
            hit.read(
                {}, part=part, begin_token=begin_token, end_token=end_token
            )  # raises, and names the cause
        tokens = range(min(begin, hit.tokens), min(end, hit.tokens))
        placements = Placer(hit._manifests[part], self.device, is_written=True).for_restore(
            tensors, hit.tokens, tokens
        )
        pieces = list(pieces_of(placements, self._buffer_bytes))
        reads: deque[Future[tuple[int, int] | None]] = deque()
        with self._turn(len(pieces), after, reads):
            read = _Read(hit, part, tokens, None if timeout is None else time.monotonic() + timeout)
            reads.extend(
                self._start_read(read, pieces, number) for number in range(min(len(pieces), self._ring_size))
            )
            layout, announced = self._upload(placements, ()), 0
            for number, piece in enumerate(pieces):
                self._send(layout, read, piece, number, reads[0].result())
                reads.popleft()
                if number + self._ring_size < len(pieces):
                    reads.append(self._start_read(read, pieces, number + self._ring_size))
                ready = pieces[number + 1].spans[0].number if number + 1 < len(pieces) else len(placements)
                announced = self._announce(placements, announced, ready, on_tensor)
            self._announce(placements, announced, len(placements), on_tensor)

    def save(
        self,
        manifest: Manifest,
        tensors: Tensors,
        write: Callable[[Tensors], object],
        *,
        is_faulty: Callable[[str, torch.Tensor], Sequence[torch.Tensor]] | None = None,
        on_copied: Callable[[], object] | None = None,
        after: Any = None,
    ) -> bool:
        """Gives the tensors' rows to `write`, such as a `Put`'s, in pieces that are valid during that call.

        A view without `first_row` starts at row 0. `on_copied` is called as soon as the tensors may change,
        which is before the first write if they fit the pinned buffers. `is_faulty` gets a name and some of
        its rows on the device, and gives flags there. If one is set, the save ends and gives False.
        """
        placements = Placer(manifest, self.device, is_written=False).for_save(tensors)
        pieces = list(pieces_of(placements, self._buffer_bytes - ALIGNMENT))
        with self._turn(len(pieces), after, ()):
            layout, fetched = self._upload(placements, pieces), 0
            for number, piece in enumerate(pieces):
                while fetched < min(len(pieces), number + self._ring_size):
                    self._fetch(layout, pieces[fetched], fetched, is_faulty)
                    fetched += 1
                if (
                    on_copied
                    and fetched == len(pieces)
                    and not any(each.is_oversized for each in pieces[number:])
                ):
                    self._copies.synchronize()
                    on_copied()
                    on_copied = None
                if not self._write(layout, piece, number, write, is_faulty):
                    return False
        if on_copied:
            on_copied()
        return True

    @contextlib.contextmanager
    def _turn(self, pieces: int, after: Any, reads: Sequence[Future[Any]]) -> Iterator[None]:
        with self._lock:
            try:
                self._copies.run(functools.partial(self._add_buffers, pieces))
                self._copies.synchronize()  # both streams use them
                self._compute.wait(after or work_so_far(self.device))
                yield
            finally:
                # After a failure too, since the engine then gives its pages to someone else.
                for read in reads:
                    read.cancel()
                self._copies.synchronize()
                self._compute.synchronize()
                wait([read for read in reads if not read.cancelled()])  # each has a timeout

    def _add_buffers(self, pieces: int) -> None:
        new = functools.partial(torch.empty, self._buffer_bytes, dtype=torch.uint8)
        while len(self._ring) < min(pieces, self._ring_size):
            self._ring.append(_Buffer(new(device="cpu", pin_memory=self.device.type != "cpu")))
        while len(self._on_device) < min(pieces, _DEVICE_BUFFERS):
            self._on_device.append(_Buffer(new(device=self.device)))

    def _upload(self, placements: Sequence[Placement], saved: Sequence[Piece]) -> Layout:
        made: list[Layout] = []
        self._compute.run(lambda: made.append(Layout(placements, saved, self._kernels, self.device)))
        self._compute.synchronize()
        return made[0]

    def _start_read(
        self, read: _Read, pieces: Sequence[Piece], number: int
    ) -> Future[tuple[int, int] | None]:
        return self._readers.submit(self._read, read, pieces[number], self._ring[number % self._ring_size])

    def _read(self, read: _Read, piece: Piece, pinned: _Buffer) -> tuple[int, int] | None:
        """Gives the offset and the length of the table of stored segments, or None for decoded rows."""
        if pinned.is_free:
            pinned.is_free.synchronize()
        if piece.is_oversized:
            return None
        numbers = [span.number for span in piece.spans]
        # The kernel finds a tensor by its place among the names.
        if (
            self._kernels
            and all(suits_kernels(span.placement) for span in piece.spans)
            and numbers[-1] - numbers[0] < len(numbers)
        ):
            names, memory = [span.placement.spec.name for span in piece.spans], pinned.memory
            options = read.hit._options(**read.options(piece))
            return _native.collect_stored(read.hit._native, names, options, memory.data_ptr(), len(memory))
        with torch.inference_mode():
            read.hit.read(
                {span.placement.spec.name: span.view_of(pinned.memory) for span in piece.spans},
                **read.options(piece),
            )
        return None

    def _send(
        self, layout: Layout, read: _Read, piece: Piece, number: int, table: tuple[int, int] | None
    ) -> None:
        first = piece.spans[0]
        if piece.is_oversized:
            self._compute.run(
                lambda: read.hit.read(
                    {first.placement.spec.name: first.placement.view}, **read.options(piece)
                )
            )
            return
        pinned, arrived = self._ring[number % self._ring_size], self._on_device[number % _DEVICE_BUFFERS]
        size = table[0] + table[1] * SEGMENT_FIELDS * 8 if table else piece.spans[-1].end
        self._copies.wait(arrived.is_free)
        self._copies.run(lambda: arrived.memory[:size].copy_(pinned.memory[:size], non_blocking=True))
        pinned.is_free = self._copies.record()
        self._compute.wait(pinned.is_free)
        self._compute.run(
            lambda: (
                layout.decode(first.number, arrived.memory, *table)
                if table
                else layout.scatter(piece, arrived.memory)
            )
        )
        arrived.is_free = self._compute.record()

    def _announce(self, placements: Sequence[Placement], begin: int, end: int, on_tensor: Any) -> int:
        if on_tensor and begin < end:
            event = self._compute.record()
            for placement in placements[begin:end]:
                on_tensor(placement.spec.name, event)
        return end

    @staticmethod
    def _gather(layout: Layout, piece: Piece, buffer: torch.Tensor, is_faulty: Any) -> None:
        """The byte after the rows tells whether they are faulty, so that asking waits for nothing."""
        layout.gather(piece, buffer)
        flags = [
            flag
            for span in piece.spans
            if is_faulty
            for flag in is_faulty(span.placement.spec.name, span.rows_in(buffer))
        ]
        buffer[piece.spans[-1].end].fill_(torch.stack(flags).any() if flags else False)

    def _fetch(self, layout: Layout, piece: Piece, number: int, is_faulty: Any) -> None:
        if piece.is_oversized:
            return
        pinned, gathered = self._ring[number % self._ring_size], self._on_device[number % _DEVICE_BUFFERS]
        size = piece.spans[-1].end + 1
        self._compute.wait(gathered.is_free)
        self._compute.run(lambda: self._gather(layout, piece, gathered.memory, is_faulty))
        self._copies.wait(self._compute.record())
        self._copies.run(lambda: pinned.memory[:size].copy_(gathered.memory[:size], non_blocking=True))
        pinned.is_free = gathered.is_free = self._copies.record()

    def _write(self, layout: Layout, piece: Piece, number: int, write: Any, is_faulty: Any) -> bool:
        if piece.is_oversized:
            memory = torch.empty(piece.spans[0].end + 1, dtype=torch.uint8, device="cpu")

            def fetch_whole() -> None:
                gathered = torch.empty_like(memory, device=self.device)
                self._gather(layout, piece, gathered, is_faulty)
                memory.copy_(gathered)

            self._compute.run(fetch_whole)
            self._compute.synchronize()
        else:
            pinned = self._ring[number % self._ring_size]
            memory = pinned.memory
            if pinned.is_free:
                pinned.is_free.synchronize()
        if memory[piece.spans[-1].end]:
            return False
        write({span.placement.spec.name: span.view_of(memory) for span in piece.spans})
        return True
