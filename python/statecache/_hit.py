"""The result of a lookup, and reads from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from . import _checks, _native
from ._manifest import Manifest, cache_type_of
from ._prompt import Match, StopReason
from ._values import CacheQuantType, Transform
from ._views import BoundView, Tensors, bind_buffers, check_disjoint, fields_of


@dataclass(frozen=True)
class StoredSegment:
    """A run of a tensor as it is stored: `rows` from `first_row`, and of each `values` from `first_value`."""

    tensor: str
    first_row: int
    rows: int
    first_value: int
    values: int
    type: CacheQuantType | None  # None: exact, in the manifest's dtype
    data: bytes
    transform: Transform  # unless NONE, `data` decodes to transformed values
    parameters: bytes  # for CENTERED: `values` means, as bf16
    is_packed: bool = False  # only on request: `data` is exact bf16 in its packed form


class Hit:
    """A lookup's result, and a lease that keeps the prefix readable until it is released or expires.

    A miss is a Hit of 0 tokens. Threads may read from one Hit at the same time.
    """

    def __init__(self, native: _native.Hit, manifests: Sequence[Manifest]) -> None:
        self._native = native
        self._manifests = manifests
        self._match = Match._of(native.match())

    @property
    def tokens(self) -> int:
        """The prefix that can be restored; 0 on a miss. Never shorten it."""
        return self._match.tokens

    @property
    def matched_tokens(self) -> int:
        """How far the prompt follows any known prefix."""
        return self._match.matched_tokens

    @property
    def reason(self) -> StopReason:
        """Why the lookup went no further."""
        return self._match.reason

    @property
    def prefix_id(self) -> str | None:
        """Names the last block that the prompt follows, for the admin commands. None if it follows none."""
        return self._match.prefix_id

    @property
    def lease_id(self) -> bytes:
        """What another process passes to `Client.attach`."""
        return self._native.lease_id()

    def has_tensor(self, name: str, part: int = 0) -> bool:
        """False for a state tensor that isn't due yet or that its writer left out, and on a miss."""
        return self._native.has_tensor(_checks.text("name", name), self._part(part))

    def read(
        self,
        tensors: Tensors,
        *,
        part: int = 0,
        begin_token: int = 0,
        end_token: int | None = None,
        threads: int = 1,
        on_tensor: Callable[[str], object] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Fills the arrays in place. A float tensor is converted to its array's float dtype.

        `part` picks one of the lookup's manifests. State tensors are read whole, whatever the token range.
        `on_tensor` gets each name in the dict's order once its array is valid, from any of the `threads`.
        After a failure, discard the restore and look up again.
        """
        options = self._options(part, begin_token, end_token, threads, timeout)
        if on_tensor is not None and not callable(on_tensor):
            raise _checks.invalid("on_tensor", on_tensor, "a function")
        is_whole = options[1] == 0 and options[2] >= self.tokens
        views = bind_buffers(self._manifests[options[0]], tensors, self.tokens if is_whole else None)
        check_disjoint(views)
        if on_tensor is None:
            self._native.read(fields_of(views), options, None)
            for view in views:
                view.copy_to_device()
            return

        def announce(index: int) -> None:
            views[index].copy_to_device()
            on_tensor(views[index].name)

        self._native.read(fields_of(views), options, announce)

    def read_stored(
        self,
        names: Iterable[str],
        on_segment: Callable[[StoredSegment], object],
        *,
        part: int = 0,
        begin_token: int = 0,
        end_token: int | None = None,
        packed: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Passes on a copy of each verified segment of those tensors, without decoding it.

        Packed bf16 comes as plain bf16, unless `packed` is set.
        """
        if not callable(on_segment):
            raise _checks.invalid("on_segment", on_segment, "a function")

        def pass_on(*fields: Any) -> None:
            tensor, first_row, rows, first_value, values, store, data, transform, *rest = fields
            place = (tensor, first_row, rows, first_value, values)
            on_segment(StoredSegment(*place, cache_type_of(store), data, Transform(transform), *rest))

        checked = [_checks.text("a tensor's name", name) for name in _checks.items("names", names)]
        options = self._options(part, begin_token, end_token, 1, timeout)
        self._native.read_stored(checked, options, bool(packed), pass_on)

    def release(self) -> None:
        """Ends the lease without waiting for the daemon. Calling it again does nothing."""
        self._native.release()

    def _part(self, part: int) -> int:
        return _checks.count("part", part, len(self._manifests) - 1)

    def _options(
        self, part: int, begin_token: int, end_token: int | None, threads: int, timeout: float | None
    ) -> tuple[int, int, int, int, int | None]:
        return (
            self._part(part),
            _checks.count("begin_token", begin_token),
            _checks.MAX_UINT64 if end_token is None else _checks.count("end_token", end_token),
            _checks.count("threads", threads, _checks.MAX_UINT32),
            _checks.timeout(timeout),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Hit of {self.tokens} tokens: {self.reason}>"


def read_whole(
    client: _native.Client, blocks: Iterable[tuple[Hit, Tensors]], threads: int, timeout: float | None
) -> None:
    fields = []
    views: list[BoundView] = []
    for block in _checks.items("blocks", blocks):
        match block:
            case (Hit() as hit, tensors):
                bound = bind_buffers(hit._manifests[0], tensors, hit.tokens or None)
            case _:
                raise _checks.invalid("a block", block, "a pair of a Hit and a dict from names to arrays")
        fields.append((hit._native, fields_of(bound)))
        views += bound
    check_disjoint(views)
    client.read_blocks(
        fields, _checks.count("threads", threads, _checks.MAX_UINT32), _checks.timeout(timeout)
    )
    for view in views:
        view.copy_to_device()
