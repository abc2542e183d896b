"""The client of statecached: lookups, admission, puts, feeds and hints."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import _checks, _native
from ._capture_shape import CaptureRequestShape, request_fields
from ._exclusive import ClosedOnExit, Exclusive
from ._feed import Feed
from ._hit import Hit, read_whole
from ._manifest import Manifest, PayloadSize, native_manifest
from ._outcome import Outcome, outcome_fields
from ._prompt import Match, Prompt, PromptLike, prompt_fields
from ._views import Tensors, bind_sources, fields_of


@dataclass(frozen=True)
class Admission:
    """Whether the store would take a request's state now. It reserves nothing."""

    admitted: bool
    size: PayloadSize  # the request's peak
    fitting_tokens: int  # a length that would be taken
    reason: str  # why it isn't admitted; empty if it is


@dataclass(frozen=True)
class PutResult:
    """What a put did."""

    tokens: int  # the prompt's length
    reused_tokens: int  # the prefix whose rows were stored already
    sent_bytes: int
    stored_bytes: int
    exact_segments: int  # stored exact, because their type couldn't hold the values


class MissingRows(NamedTuple):
    """Rows [begin_row, end_row) of a tensor that the store lacks. A state tensor is one row."""

    name: str
    begin_row: int
    end_row: int


@dataclass(frozen=True, eq=False)
class KeyedBlock:
    """One block of an engine that exposes hashes in place of tokens.

    The opaque `key` must stand for all that the state depends on. The tensors have the shapes of a prefix of
    `tokens`. `parent` is the key of the block before it, if known, which is then evicted after it.
    """

    key: str | bytes
    tokens: int
    tensors: Tensors
    parent: str | bytes = ""


class Put(ClosedOnExit):
    """A put in steps. Nothing is visible before `commit`; closing it earlier, or a failure, abandons it."""

    def __init__(self, native: _native.Put, manifest: Manifest) -> None:
        self._manifest = manifest
        self._missing = tuple(MissingRows(*fields) for fields in native.missing())
        self._native = Exclusive(native, "put")

    @property
    def missing(self) -> tuple[MissingRows, ...]:
        """The rows that the store lacked when the put began."""
        return self._missing

    def write(self, tensors: Tensors, *, timeout: float | None = None) -> None:
        """Sends those rows of the arrays that are still missing. Any order will do."""
        views = bind_sources(self._manifest, tensors)
        with self._native.use() as native:
            native.write(fields_of(views), _checks.timeout(timeout))

    def commit(self, *, timeout: float | None = None) -> PutResult:
        """Makes the put visible, once every missing row is written."""
        with self._native.use() as native:
            return PutResult(*native.commit(_checks.timeout(timeout)))

    def close(self) -> None:
        """Abandons the put, unless it was committed."""
        self._native.close()


class Client:
    """Talks to a daemon. It connects on demand, and may be shared between threads and across a fork.

    `address` is a socket path, host:port or tls://host:port; left out, it is STATECACHE_ADDRESS or the
    daemon's default socket. `namespace` and `name` default to STATECACHE_NAMESPACE and
    STATECACHE_CLIENT_NAME. `token_file` and the `tls_` options are files, each read for every new connection,
    and default to STATECACHE_TOKEN_FILE, STATECACHE_TLS_CA and so on. With a `tls_` one, host:port means TLS.
    Times are in seconds: `transfer_timeout` is for reads and puts, and `lookup_timeout` for all else.
    Every failure, an absent daemon included, raises `Error`.
    """

    def __init__(
        self,
        address: _checks.PathLike | None = None,
        *,
        namespace: str | None = None,
        name: str | None = None,
        lookup_timeout: float = 5.0,
        transfer_timeout: float = 60.0,
        token_file: _checks.PathLike | None = None,
        tls_ca: _checks.PathLike | None = None,
        tls_certificate: _checks.PathLike | None = None,
        tls_key: _checks.PathLike | None = None,
    ) -> None:
        self._native = _native.Client.make(
            _checks.optional_path("address", address),
            "" if namespace is None else _checks.text("namespace", namespace),
            "" if name is None else _checks.text("name", name),
            _checks.milliseconds("lookup_timeout", lookup_timeout),
            _checks.milliseconds("transfer_timeout", transfer_timeout),
            _checks.optional_path("token_file", token_file),
            _checks.optional_path("tls_ca", tls_ca),
            _checks.optional_path("tls_certificate", tls_certificate),
            _checks.optional_path("tls_key", tls_key),
        )

    @property
    def address(self) -> str:
        """The socket's path or host:port that it connects to, whether that was given or is the default."""
        return os.fsdecode(self._native.address())

    def lookup(
        self,
        manifests: Manifest | Sequence[Manifest],
        prompt: PromptLike,
        *,
        max_tokens: int | None = None,
        align: int = 1,
        lease: float = 60.0,
        request: int = 0,
        timeout: float | None = None,
    ) -> Hit:
        """Finds and leases the longest prefix at which every tensor of every manifest can be supplied.

        It has at most `max_tokens` (engines pass the prompt's length - 1), and is a multiple of `align`.
        Each read starts the `lease` time again. `request` is a random number for the request, if `report`
        will tell what became of it. With 0, the daemon counts every token that is read as restored.
        """
        parts = _parts(manifests)
        options = _lookup_options(max_tokens, align, lease, timeout, request)
        return Hit(self._native.lookup([*map(native_manifest, parts)], prompt_fields(prompt), options), parts)

    def probe(
        self,
        manifests: Manifest | Sequence[Manifest],
        prompt: PromptLike,
        *,
        max_tokens: int | None = None,
        align: int = 1,
        timeout: float | None = None,
    ) -> Match:
        """A lookup that takes no lease and leaves recency alone."""
        parts = [*map(native_manifest, _parts(manifests))]
        options = _lookup_options(max_tokens, align, 60.0, timeout)
        return Match._of(self._native.probe(parts, prompt_fields(prompt), options))

    def report(self, manifest: Manifest, outcome: Outcome) -> None:
        """Tells the daemon what became of a request. It never waits, and is lost if no daemon takes it soon.

        `manifest` is the first of its lookups' manifests.
        """
        self._native.report(native_manifest(manifest), outcome_fields(outcome))

    def attach(self, lease_id: bytes, manifest: Manifest, *, timeout: float | None = None) -> Hit:
        """Opens one manifest's part of a lease that another client or process holds."""
        lease_id = _checks.instance("lease_id", lease_id, bytes)
        return Hit(
            self._native.attach(lease_id, native_manifest(manifest), _checks.timeout(timeout)), [manifest]
        )

    def admit(
        self, manifest: Manifest, request: CaptureRequestShape, *, timeout: float | None = None
    ) -> Admission:
        """Sizes a request before anything is computed, and tells whether its state would be taken."""
        admitted, raw_bytes, stored_bytes, fitting_tokens, reason = self._native.admit(
            native_manifest(manifest), request_fields(request), _checks.timeout(timeout)
        )
        return Admission(admitted, PayloadSize(raw_bytes, stored_bytes), fitting_tokens, reason)

    def put(
        self,
        manifest: Manifest,
        prompt: PromptLike,
        tensors: Tensors,
        *,
        sync: bool = False,
        time_to_live: float | None = None,
        user_salt: str | bytes = "",
        timeout: float | None = None,
    ) -> PutResult:
        """Stores the state of the whole prompt atomically, and sends only what is missing.

        Every tensor with rows needs an array, which may leave out first rows that are stored already. The
        state tensors come together or not at all. With `sync`, it waits until the put is on the disk.
        What it adds is removed once nobody has used it for `time_to_live`. `statecache clear --salt` finds
        it by `user_salt`, or else by the prompt's own salt.
        """
        native = native_manifest(manifest)
        views = bind_sources(manifest, tensors)
        options = _put_options(sync, timeout, time_to_live, user_salt)
        return PutResult(*self._native.put(native, prompt_fields(prompt), fields_of(views), options))

    def begin_put(
        self,
        manifest: Manifest,
        prompt: PromptLike,
        offers: Iterable[str] | Mapping[str, int] | None = None,
        *,
        sync: bool = False,
        time_to_live: float | None = None,
        user_salt: str | bytes = "",
        timeout: float | None = None,
    ) -> Put:
        """Starts a put for tensors that come one at a time.

        `offers` names them, or maps each name to the first row that the caller has. Left out, it is every
        tensor that is due, whole.
        """
        native = native_manifest(manifest)
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        if offers is None:
            offers = [spec.name for spec in manifest.tensors if spec.due_at_tokens <= len(prompt)]
        pairs = (
            offers.items()
            if isinstance(offers, Mapping)
            else [(name, 0) for name in _checks.items("offers", offers)]
        )
        checked = [
            (_checks.text("a tensor's name", name), _checks.count("first_row", row)) for name, row in pairs
        ]
        options = _put_options(sync, timeout, time_to_live, user_salt)
        return Put(self._native.begin_put(native, prompt_fields(prompt), checked, options), manifest)

    def probe_blocks(
        self,
        manifest: Manifest,
        keys: Iterable[str | bytes],
        *,
        counts_losses: bool = False,
        timeout: float | None = None,
    ) -> list[int]:
        """For each key, its block's tokens, or 0. It takes no lease and leaves recency alone.

        With `counts_losses`, the blocks that the store once had count as lost tokens in `statecache report`.
        """
        return self._native.probe_blocks(
            native_manifest(manifest), _keys(keys), _checks.timeout(timeout), bool(counts_losses)
        )

    def get_blocks(
        self,
        manifest: Manifest,
        keys: Iterable[str | bytes],
        *,
        lease: float = 60.0,
        is_reported: bool = False,
        timeout: float | None = None,
    ) -> list[Hit]:
        """For each of at most 4,096 keys, a Hit to read its whole block from, or a miss.

        With `is_reported`, the daemon counts neither a request nor the reads, since `report` will tell.
        """
        lease_ms = _checks.milliseconds("lease", lease)
        hits = self._native.get_blocks(
            native_manifest(manifest), _keys(keys), lease_ms, _checks.timeout(timeout), bool(is_reported)
        )
        return [Hit(hit, [manifest]) for hit in hits]

    def read_blocks(
        self, blocks: Iterable[tuple[Hit, Tensors]], *, threads: int = 1, timeout: float | None = None
    ) -> None:
        """Fills each hit's arrays as `Hit.read` does, but with one request for many hits.

        After a failure none of the arrays is valid.
        """
        read_whole(self._native, blocks, threads, timeout)

    def put_blocks(
        self,
        manifest: Manifest,
        blocks: Iterable[KeyedBlock],
        *,
        sync: bool = False,
        time_to_live: float | None = None,
        user_salt: str | bytes = "",
        timeout: float | None = None,
    ) -> list[PutResult]:
        """Stores the blocks in order, each atomically. A key that is stored keeps its bytes."""
        native = native_manifest(manifest)
        checked = [_checks.instance("a block", each, KeyedBlock) for each in _checks.items("blocks", blocks)]
        views = [bind_sources(manifest, block.tensors) for block in checked]
        fields = [
            (
                _checks.octets("a block's key", block.key),
                _checks.octets("a block's parent", block.parent),
                _checks.count("a block's tokens", block.tokens),
                fields_of(sources),
            )
            for block, sources in zip(checked, views, strict=True)
        ]
        results = self._native.put_blocks(
            native, fields, _put_options(sync, timeout, time_to_live, user_salt)
        )
        return [PutResult(*result) for result in results]

    def watch(self, manifests: Manifest | Sequence[Manifest], *, salt: str | bytes = "") -> Feed:
        """Follows what is stored under the manifests. Only prompts with that salt show their tokens."""
        parts = [*map(native_manifest, _parts(manifests))]
        return Feed(self._native.watch(parts, _checks.octets("salt", salt)))

    def retain(
        self,
        name: str,
        manifests: Manifest | Sequence[Manifest],
        prompt: PromptLike,
        *,
        duration: float = 300.0,
        timeout: float | None = None,
    ) -> int:
        """Has what is stored of the prompt evicted only after all that isn't retained, and gives its tokens.

        A name stands for one retention in the namespace: using it again adds to that, and never shortens it.
        `duration` is at most an hour. It fails with NO_SPACE once the namespace retains its share.
        """
        return self._native.retain(
            _checks.text("name", name),
            [*map(native_manifest, _parts(manifests))],
            prompt_fields(prompt),
            _checks.milliseconds("duration", duration),
            _checks.timeout(timeout),
        )

    def retain_blocks(
        self,
        name: str,
        manifest: Manifest,
        keys: Iterable[str | bytes],
        *,
        duration: float = 300.0,
        timeout: float | None = None,
    ) -> int:
        """As `retain`, for keyed blocks."""
        return self._native.retain_blocks(
            _checks.text("name", name),
            native_manifest(manifest),
            _keys(keys),
            _checks.milliseconds("duration", duration),
            _checks.timeout(timeout),
        )

    def release(self, name: str, *, timeout: float | None = None) -> None:
        """Ends a retention, if there is one."""
        self._native.release(_checks.text("name", name), _checks.timeout(timeout))

    def prefetch(
        self, manifests: Manifest | Sequence[Manifest], prompt: PromptLike, *, timeout: float | None = None
    ) -> int:
        """Starts to bring the prompt's state into the page cache, and from the shared tier.

        It takes no lease and doesn't wait. It gives the tokens that the daemon has on its own disk.
        """
        parts = [*map(native_manifest, _parts(manifests))]
        return self._native.prefetch(parts, prompt_fields(prompt), _checks.timeout(timeout))

    def prefetch_blocks(
        self, manifest: Manifest, keys: Iterable[str | bytes], *, timeout: float | None = None
    ) -> int:
        """As `prefetch`, for keyed blocks."""
        return self._native.prefetch_blocks(native_manifest(manifest), _keys(keys), _checks.timeout(timeout))


def _keys(keys: Iterable[str | bytes]) -> list[bytes]:
    return [_checks.octets("a block's key", key) for key in _checks.items("keys", keys)]


def _parts(manifests: Manifest | Sequence[Manifest]) -> list[Manifest]:
    if not isinstance(manifests, Manifest | list | tuple):
        raise _checks.invalid("manifests", manifests, "a Manifest or a list of them")
    return [manifests] if isinstance(manifests, Manifest) else list(manifests)


def _lookup_options(
    max_tokens: int | None, align: int, lease: float, timeout: float | None, request: int = 0
) -> tuple[int, int, int, int | None, int]:
    return (
        _checks.MAX_UINT64 if max_tokens is None else _checks.count("max_tokens", max_tokens),
        _checks.count("align", align, _checks.MAX_UINT32),
        _checks.milliseconds("lease", lease),
        _checks.timeout(timeout),
        _checks.count("request", request),
    )


def _put_options(
    sync: bool, timeout: float | None, time_to_live: float | None, user_salt: str | bytes
) -> tuple[bool, int | None, int, bytes]:
    return (
        bool(sync),
        _checks.timeout(timeout),
        _checks.time_to_live(time_to_live),
        _checks.octets("user_salt", user_salt),
    )
