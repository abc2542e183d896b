"""A tier behind the host pool of vLLM's own offloading connector, which does all the copying on the GPU."""

import inspect
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.base import LookupResult, Medium, get_offload_group_idx, make_offload_key
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from .._digests import digest_of
from .._engines import caller_of_class, log_as_vllm_does, refuse, with_replica_name
from .._errors import InvalidArgumentError
from .._kv_hints import Hints, Wish
from ._chunks import Chunk, ChunkStore, manifest_of, rows_of
from ._events import ChunkEvents
from ._formats import PageFormats, page_formats_of
from ._groups import check_engine
from ._identity import identity_of, kernels_of
from ._options import EngineOptions
from ._outcomes import Outcomes
from ._releases import has_chunks, tier_request_context
from ._watch import Inputs, Watch

_LOOKUP_THREADS = 2
_LOAD_THREADS = 4


@dataclass(frozen=True)
class _Rank:
    identity: dict[str, Any] | None
    kernels: str
    formats: PageFormats
    host: str


def _describe_rank(worker: Any, weights: str | None) -> _Rank:
    config = worker.vllm_config
    formats = page_formats_of(config, worker.model_runner.kv_cache_config)
    return _Rank(identity_of(config, worker, weights), kernels_of(config), formats, socket.gethostname())


@dataclass
class _Request:
    theirs: Any
    inputs: Inputs
    generation: int  # of the engine's weights, when it arrived
    salt: str | None = None
    keys: dict[bytes, str] = field(default_factory=dict)  # ours, by vLLM's
    unasked: dict[int, list[str]] = field(default_factory=dict)  # by group
    # Groups cover the same tokens, so losses count in one: the first that vLLM asks about.
    counted_group: int | None = None
    probes: dict[str, tuple[Future[set[str]], float] | None] = field(default_factory=dict)  # with deadlines
    has_failed_load: bool = False
    wish: Wish | None = None


@dataclass(frozen=True)
class _Job:
    result: Future[JobResult]
    request: _Request | None = None  # for a load
    begins: dict[bytes, int] = field(default_factory=dict)  # of a load's chunks, by vLLM's key
    stored_chunks: int = 0


class StatecacheTier(SecondaryTierManager):
    """For vLLM's scheduler thread. Only `drain_jobs` and `shutdown` wait for the daemon."""

    medium = Medium.STORAGE

    def __init__(self, **given: Any) -> None:
        theirs = inspect.signature(SecondaryTierManager.__init__).parameters
        super().__init__(**{name: given.pop(name) for name in list(given) if name in theirs})
        log_as_vllm_does()
        offloading = self._offloading_spec.config
        options = with_replica_name(
            EngineOptions.parse(given, "the tier's config"), "vllm", offloading.engine_id
        )
        if options.storage:
            raise InvalidArgumentError(
                "the tier stores vLLM's chunks as they are; only the connector takes storage"
            )
        if (engine := caller_of_class(EngineCore)) is None:
            refuse("a tier outside an engine", "only the engine can tell what computed a chunk")
        config = engine.vllm_config
        check_engine(config)
        if not config.cache_config.prefix_caching_hash_algo.startswith("sha256"):
            refuse("a --prefix-caching-hash-algo under which two prompts can have one key", "use sha256")
        self._watch = Watch(config, has_host_pool=True)
        self._client = options.client()
        self._hints = Hints(self._client)
        self._epoch: str | None = ""
        self._events = ChunkEvents(config, lambda: self._epoch == "") if options.events else None
        ranks: list[_Rank] = self._watch.call_workers(_describe_rank, options.weights)
        floats = {rank.formats.floats for rank in ranks}
        self._floats = floats.pop() if len(floats) == 1 else None
        self._chunk_tokens = {
            group.group_id: group.tokens_per_block * offloading.cache.blocks_per_chunk
            for group in offloading.groups
        }
        self._store = self._open_store(config, ranks)
        self._outcomes = Outcomes(
            caller_of_class(SchedulerInterface),
            self._client,
            lambda: self._store.manifest if self._store else None,
        )
        self._lookup_timeout = options.lookup_timeout
        self._max_stored_chunks = int(len(self._primary_kv_view) * options.max_save_share)
        self._generation = 0
        self._requests: dict[str, _Request] = {}
        self._jobs: dict[int, _Job] = {}
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS, "statecache-lookup")
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "statecache-load")
        # One thread, so that a chunk's parent is stored before it.
        self._saver = ThreadPoolExecutor(1, "statecache-save")

    def on_new_request(self, req_context: Any) -> Any:
        request = self._watch.requests.get(req_context.req_id)
        if self._store is not None and request is not None and (inputs := self._watch.inputs_of(request)):
            self._follow_epoch()
            self._requests[req_context.req_id] = _Request(request, inputs, self._generation)
            self._follow_hints(req_context, self._store)
        return tier_request_context()

    def on_request_finished(self, req_context: Any) -> None:
        self._requests.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        request = self._certain(req_context, checks_adapter=False)
        if request is None or request.has_failed_load:
            return LookupResult.MISS
        ours = self._key(request, key, req_context.get_offload_key_position(key))
        if ours not in request.probes:
            request.probes[ours] = None
            group = get_offload_group_idx(key)
            request.unasked.setdefault(group, []).append(ours)
            if request.counted_group is None:
                request.counted_group = group
        if (probe := request.probes[ours]) is None:
            return LookupResult.RETRY
        stored, deadline = probe
        if not stored.done():
            return LookupResult.RETRY if time.monotonic() < deadline else LookupResult.MISS
        return LookupResult.HIT if ours in stored.result() else LookupResult.MISS

    def on_schedule_end(self, context: Any) -> None:
        self._follow_epoch()
        for request in self._requests.values():
            while request.unasked and self._store is not None:
                group, keys = request.unasked.popitem()
                probe = (
                    self._lookups.submit(self._store.probe, keys, group == request.counted_group),
                    time.monotonic() + self._lookup_timeout,
                )
                request.probes |= dict.fromkeys(keys, probe)

    def submit_store(self, job_metadata: Any) -> None:
        job, store = job_metadata, self._store
        request = self._certain(job.req_context, checks_adapter=True)
        # A waiting chunk can't leave the host pool, and a full pool would take no more from the GPU.
        waiting = sum(each.stored_chunks for each in self._jobs.values())
        if (
            request is None
            or store is None
            or not request.inputs.terms.store
            or (waiting and waiting + len(job.keys) > self._max_stored_chunks)
        ):
            self._end(JobResult(job.job_id, success=False))
            return
        chunks = [*self._chunks(request, job).values()]

        def save() -> JobResult:
            is_stored = store.write(chunks, request.inputs.terms)
            if request.wish is not None:
                self._hints.retain_blocks(request.wish, store.manifest, [chunk.key for chunk in chunks])
            return JobResult(job.job_id, is_stored)

        self._jobs[job.job_id] = _Job(self._saver.submit(self._timed, save), stored_chunks=len(chunks))

    def submit_load(self, job_metadata: Any) -> None:
        job, store = job_metadata, self._store
        if not has_chunks(job):
            self._end(JobResult(job.job_id, success=True))
            return
        request = self._certain(job.req_context, checks_adapter=True)
        if request is None or store is None:
            self._requests.pop(job.req_context.req_id, None)
            self._end(JobResult(job.job_id, success=False))
            return
        chunks = self._chunks(request, job)

        def load() -> JobResult:
            filled = store.read([*chunks.values()])
            return JobResult(job.job_id, filled == len(chunks), successful_keys=[*chunks][:filled])

        begins = {
            key: end - self._chunk_tokens[get_offload_group_idx(key)]
            for key in chunks
            if (end := job.req_context.get_offload_key_position(key))
        }
        self._jobs[job.job_id] = _Job(self._loaders.submit(self._timed, load), request, begins)

    def get_finished_jobs(self) -> list[JobResult]:
        results = []
        for job_id, job in [(job_id, job) for job_id, job in self._jobs.items() if job.result.done()]:
            del self._jobs[job_id]
            results.append(
                JobResult(job_id, success=False) if job.result.cancelled() else job.result.result()
            )
            if job.request is not None:
                self._note_load(job.request, job.begins, results[-1])
        return results

    def has_pending_work(self) -> bool:
        return bool(self._jobs)

    def drain_jobs(self) -> None:
        results = [job.result for job in self._jobs.values()]
        wait(results, self._lookup_timeout)
        wait([result for result in results if not result.cancel()])  # for calls that have a timeout

    def shutdown(self) -> None:
        self.drain_jobs()
        for threads in (self._lookups, self._loaders, self._saver):
            threads.shutdown(cancel_futures=True)
        self._hints.close()
        if self._events is not None:
            self._events.close()
        if self._store is not None:
            self._store.close()
            self._store = None

    def _note_load(self, request: _Request, begins: dict[bytes, int], result: JobResult) -> None:
        if not result.success:
            request.has_failed_load = True  # or vLLM would ask for the same chunks for ever
        tally = self._outcomes.tally_of(request.theirs)
        tally.load_seconds += result.transfer_time or 0
        loaded = [tally.first_loaded, *map(begins.get, result.successful_keys or ())]
        tally.first_loaded = min((begin for begin in loaded if begin is not None), default=None)

    def _open_store(self, config: Any, ranks: list[_Rank]) -> ChunkStore | None:
        """None if a rank can't be sure of its weights."""
        if config.parallel_config.nnodes > 1 or {rank.host for rank in ranks} != {socket.gethostname()}:
            refuse("a tier for ranks on several machines", "it would see only this machine's host pool")
        identities = [rank.identity for rank in ranks if rank.identity is not None]
        if len(identities) < len(ranks):
            return None
        extra = {
            "kernels": ", ".join(sorted({rank.kernels for rank in ranks})),
            "ranks": digest_of(identities),
        }
        if any(compressed := [rank.formats.compressed for rank in ranks]):
            extra["compressed"] = digest_of(compressed)
        offloading, events, notes = self._offloading_spec.config, self._events, None
        if events is not None:
            extra["hashes"] = events.identity(config)
            notes = events.notes(rows_of(offloading, self.block_size_bytes), self._chunk_tokens[events.group])
        manifest = manifest_of(
            identities[0] | {"extra": identities[0]["extra"] | extra},
            f"{config.model_config.served_model_name} on vLLM's tier",
            offloading,
            self.block_size_bytes,
            notes,
        )
        if events is not None:
            events.start(self._client, [manifest])
        return ChunkStore(self._client, manifest, self._primary_kv_view, notes)

    def _follow_hints(self, context: Any, store: ChunkStore) -> None:
        request = self._requests[context.req_id]
        theirs = request.theirs
        wish = self._hints.take(theirs.kv_hints, theirs.session_id, request.inputs.cache_salt)
        if wish is None or self._certain(context, checks_adapter=True) is None:
            return
        request.wish = wish
        # vLLM asks a tier only about the chunks that it lacks itself.
        keys = [
            key
            for group, tokens in self._chunk_tokens.items()
            for end in range(tokens, theirs.num_tokens + 1, tokens)
            if (key := self._key_at(request, group, end))
        ]
        if wish.prefetches:
            self._hints.prefetch_blocks(store.manifest, keys)
        self._hints.retain_blocks(wish, store.manifest, keys)

    def _follow_epoch(self) -> None:
        if self._watch.is_awake and (epoch := self._watch.epoch()) != self._epoch:
            self._epoch = epoch
            self._generation += 1

    def _certain(self, context: Any, *, checks_adapter: bool) -> _Request | None:
        """None unless it is certain what computes the request's state."""
        self._follow_epoch()
        request = self._requests.get(context.req_id)
        if request is None or self._epoch is None or request.generation != self._generation:
            return None
        if request.salt is None or checks_adapter:
            adapter = request.inputs.adapter
            if (digest := "" if adapter is None else adapter.digest()) is None:
                return None
            request.salt = request.inputs.salt(digest, self._epoch)
        return request

    def _key(self, request: _Request, key: bytes, end: int | None) -> str:
        """vLLM's key knows an adapter and media only by their names."""
        if key not in request.keys:
            media = [each for each in request.inputs.media if end is None or each[0] <= end]
            request.keys[key] = digest_of([key.hex(), request.salt, media])
        return request.keys[key]

    def _key_at(self, request: _Request, group: int, end: int) -> str:
        """Of the chunk that ends there, whether or not vLLM has asked about it. Empty for none."""
        hashes = request.theirs.block_hashes
        count = end // self._offloading_spec.config.cache.tokens_per_hash
        if end % self._chunk_tokens[group] or not 0 < count <= len(hashes):
            return ""
        return self._key(request, make_offload_key(hashes[count - 1], group), end)

    def _chunks(self, request: _Request, job: Any) -> dict[bytes, Chunk]:
        """By vLLM's key, in the prompt's order. A job's own order is arbitrary."""
        context, chunks = job.req_context, {}
        placed = zip(job.keys, job.chunk_ids, strict=True)
        for end, key, slot in sorted(
            (context.get_offload_key_position(key) or 0, key, slot) for key, slot in placed
        ):
            group = get_offload_group_idx(key)
            parent = self._key_at(request, group, end - self._chunk_tokens[group])
            ours = self._key(request, key, context.get_offload_key_position(key))
            chunks[key] = Chunk(ours, int(slot), parent, self._floats, self._note(request, group, end))
        return chunks

    def _note(self, request: _Request, group: int, end: int) -> object:
        tokens = self._chunk_tokens[group]
        if self._events is None or group != self._events.group or end == 0 or end % tokens:
            return None
        # The engine's own salt is set too where vLLM's hashes had to be kept from another adapter's.
        is_public = request.inputs.may_be_announced and not request.theirs.cache_salt and self._epoch == ""
        return self._events.note_of(request.theirs, end - tokens, end) if is_public else None

    def _end(self, result: JobResult) -> None:
        ended: Future[JobResult] = Future()
        ended.set_result(result)
        self._jobs[result.job_id] = _Job(ended)

    @staticmethod
    def _timed(transfer: Callable[[], JobResult]) -> JobResult:
        began = time.monotonic()
        result = transfer()
        result.transfer_time = time.monotonic() - began
        return result
