"""Follows what an engine computes its state from: its weights, and each request's salt, adapter and media.

vLLM tells a connector about none of their changes, so this stands in front of a few of the engine's methods.
"""

import contextlib
import inspect
import secrets
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm.v1.engine.core import EngineCore, EngineCoreProc

from .._digests import digest_of
from .._engines import caller_of_class, intercept
from .._errors import InvalidArgumentError
from .._guard import Guard, log
from .._terms import Terms
from ._adapters import Adapter, Adapters
from ._media import Media
from ._weights import Loads, fingerprint, started_ns

_MAX_SALT_BYTES = 1024

# Any other call to the workers may change the weights, which are then checked before their next use.
_ROUTINE_CALLS = frozenset(
    {
        "check_health",
        "execute_dummy_batch",
        "execute_model",
        "flush_aux_output",
        "has_incomplete_weight_update",
        "list_loras",
        "pin_lora",
        "probe_forward",
        "sample_tokens",
        "take_draft_token_ids",
    }
)


@dataclass(frozen=True)
class Inputs:
    """What a request's state depends on, beside its tokens and the engine, and how it may be stored."""

    cache_salt: str
    adapter: Adapter | None
    media: tuple[tuple[int, int, str], ...]  # position, length and the content's digest
    terms: Terms

    @property
    def may_be_announced(self) -> bool:
        """A salt keeps a prompt from the namespace's other clients, and tokens don't tell media apart."""
        return not (self.cache_salt or self.media)

    def salt(self, adapter_digest: str, epoch: str) -> str:
        """A request's own salt where nothing else counts, so that `statecache explain --salt` finds it."""
        own = self.cache_salt
        is_plain = own.isascii() and len(own) <= _MAX_SALT_BYTES and not own.startswith("sha256:")
        return own if is_plain and not (adapter_digest or epoch) else digest_of([own, adapter_digest, epoch])


def _terms_of(request: Any, cache_salt: str) -> Terms:
    try:
        return Terms.parse((request.kv_transfer_params or {}).get("statecache"), cache_salt)
    except InvalidArgumentError as error:
        log.warning(
            "statecache: request %r isn't stored: in kv_transfer_params, %s", request.request_id, error
        )
        return Terms(store=False)


class Watch:
    """Made while vLLM builds its scheduler. It lives as long as the engine, and serves the engine's thread,
    though vLLM may have `inputs_of` called first on the thread that receives requests."""

    def __init__(self, config: Any, *, has_host_pool: bool = False) -> None:
        """`has_host_pool`: vLLM keeps pages in host memory too, until its connector is reset."""
        self._has_host_pool = has_host_pool
        self.requests: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # by id
        self._adapters = Adapters(started_ns(config))
        self._media = Media(config)
        self._guard = Guard()
        self._epoch = ""
        self._is_pausing = False
        self._is_suspect = False  # the weights may have changed since they were checked
        self._is_mixed = False  # vLLM's own cache may have pages of other weights than the epoch's
        self._loads = Loads.count
        # A scheduler that is driven without an engine has no calls to follow.
        self._engine = engine = caller_of_class(EngineCore)
        if engine is not None:
            self._call_workers = engine.model_executor.collective_rpc
            self._fingerprints = self._call_workers(fingerprint)
            intercept(engine.model_executor, "collective_rpc", self._around_worker_call)
            intercept(engine, "preprocess_add_request", self._around_new_request)
            intercept(engine, "reset_prefix_cache", self._around_reset)
            intercept(engine, "_reset_caches", self._around_pause)

    def epoch(self) -> str | None:
        """Empty while the engine has the weights that it started with. None if nothing may be stored or
        restored. Call it before each step that computes, and never while the engine sleeps."""
        if self._engine is not None and (self._is_suspect or self._loads != Loads.count):
            self._is_suspect, self._loads = False, Loads.count
            if not self._is_mixed:
                self._check_weights()
        return None if self._is_mixed else self._epoch

    @property
    def is_awake(self) -> bool:
        return not self._engine.model_executor.is_sleeping

    def call_workers(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Each gives the function vLLM's worker first."""
        return [] if self._engine is None else list(self._call_workers(function, args=arguments))

    def inputs_of(self, request: Any) -> Inputs | None:
        """None if the request isn't cached. The first call must come before vLLM looks in its own cache."""
        if not hasattr(request, "statecache_inputs"):
            try:
                request.statecache_inputs = self._examine(request)
            except Exception:
                log.exception("statecache: a request isn't cached, because its inputs can't be identified")
                request.statecache_inputs = None
        inputs: Inputs | None = request.statecache_inputs
        return inputs

    def _examine(self, request: Any) -> Inputs | None:
        cache_salt, adapter, is_renamed = request.cache_salt or "", None, False
        if request.lora_request is not None:
            adapter, is_renamed = self._adapters.used_by(request.lora_request)
            if is_renamed:
                request.cache_salt = digest_of([cache_salt, adapter.token])
        media = []
        for feature in request.mm_features if self._media.sees_content else ():
            identifier, place = feature.identifier, feature.mm_position
            if digest := self._media.identify(feature, adapter.token if adapter else ""):
                media.append((place.offset, place.length, digest))
            is_renamed |= feature.identifier != identifier
        if is_renamed:
            request.block_hashes.clear()
            request.update_block_hashes()
        if len(media) < len(request.mm_features):
            self._guard.warn_once(
                "requests with media aren't cached where the scheduler doesn't get their content"
            )
        elif request.prompt_embeds is not None or request.resumable:
            self._guard.warn_once("requests with prompt embeddings or streaming input aren't cached")
        elif adapter is None or adapter.digest() is not None:
            return Inputs(cache_salt, adapter, tuple(sorted(media)), _terms_of(request, cache_salt))
        return None

    def _check_weights(self) -> None:
        fingerprints = self._call_workers(fingerprint)
        self._fingerprints = self._fingerprints or fingerprints
        if fingerprints != self._fingerprints:
            self._is_mixed = True
            self._guard.warn_once(
                "the model has changed since the engine started, so nothing is stored or restored "
                "until it has its first weights again and its prefix cache is reset"
            )

    def _around_new_request(self, make: Any, *arguments: Any, **keywords: Any) -> Any:
        request, wave = make(*arguments, **keywords)
        # Hashing here keeps it off the engine's thread.
        self.inputs_of(request)
        self.requests[request.request_id] = request
        # In the user's own process, their code can write to the weights between two runs.
        if not isinstance(self._engine, EngineCoreProc) and not self._engine.scheduler.requests:
            self._is_suspect = True
        return request, wave

    def _around_worker_call(self, call: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(method, str) and method in _ROUTINE_CALLS:
            return call(method, *arguments, **keywords)
        given = inspect.signature(call).bind(method, *arguments, **keywords).arguments
        with self._following(method, [*given.get("args", ()), *(given.get("kwargs") or {}).values()]):
            return call(method, *arguments, **keywords)

    @contextlib.contextmanager
    def _following(self, method: Any, arguments: list[Any]) -> Iterator[None]:
        if method == "add_lora":
            with self._adapters.loading(arguments[0], self._paths_in_use(arguments[0].lora_int_id)):
                yield
        elif method == "remove_lora":
            yield
            self._adapters.remove(arguments[0], is_in_use=bool(self._paths_in_use(arguments[0])))
        else:
            self._is_suspect = True
            yield

    def _paths_in_use(self, lora_id: int) -> set[str]:
        loras = (request.lora_request for request in self._engine.scheduler.requests.values())
        return {lora.lora_path for lora in loras if lora is not None and lora.lora_int_id == lora_id}

    def _around_pause(self, reset_caches: Any, *arguments: Any, **keywords: Any) -> None:
        self._is_pausing = True
        try:
            reset_caches(*arguments, **keywords)
        finally:
            self._is_pausing = False

    def _around_reset(
        self, reset: Any, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        self._is_suspect = True
        is_empty: bool = reset(reset_running_requests, reset_connector)
        # A pause or a sleep resets the connector too, whether or not the weights will change.
        if reset_connector and not self._is_pausing:
            self._epoch, self._fingerprints, self._is_mixed = secrets.token_hex(16), None, True
        if is_empty and (reset_connector or not self._has_host_pool):
            self._is_mixed = False
        return is_empty
