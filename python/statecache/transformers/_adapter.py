"""Joins a model's `generate` to statecache."""

import contextlib
import contextvars
import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import statecache

from .._outcome import new_request_number
from .._terms import Terms
from ._bypass import Bypass, BypassWarning, check_arguments, check_inputs, check_model
from ._costs import Costs
from ._identity import Identity, count_edits
from ._probe import probe
from ._request import Binding, Request
from ._salt import current_salt, salted
from ._store import Store, transfers_to

_Model = TypeVar("_Model")

_OVERRIDES = {
    "generate": "_generate",
    "_prefill": "_prefill",
    "prepare_inputs_for_generation": "_prepare_inputs",
}


@dataclass(frozen=True)
class Reuse:
    """What the cache did for one call of `generate`. Each tuple has an entry for each row and beam."""

    prompt_tokens: tuple[int, ...] = ()
    restored_tokens: tuple[int, ...] = ()
    bypass: str | None = None  # why the call ran without the cache


@dataclass
class _Call:
    owner: "PrefixCache"
    arguments: Mapping[str, Any]
    terms: Terms
    number: int = field(default_factory=new_request_number)
    has_prefilled: bool = False
    request: Request | None = None


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


class PrefixCache:
    """A wrapped model's `statecache` attribute. `wrap` makes it."""

    last: Reuse
    """The latest call of `generate` that got through its prefill, on any thread."""

    def __init__(
        self,
        model: Any,
        store: Store,
        cache_types: tuple[str, str] | None,
        storage: dict[str, Any],
        identity: Mapping[str, str],
        always_restore: bool,
    ) -> None:
        self.last = Reuse()
        self._model = model
        self._store = store
        self._cache_types = cache_types
        self._storage = storage
        self._extra_identity = identity
        self._always_restore = always_restore
        self._identity: Identity | None = None
        self._binding: Binding | None = None
        self._unusable: tuple[dict[str, Any], str] | None = None  # an identity that failed its probe, and why
        self._has_prompt_tuning = False
        self._warned: set[str] = set()

    @property
    def manifest(self) -> statecache.Manifest | None:
        """The manifest of the model as it is now, or None if it bypasses the cache."""
        try:
            return self._bind().manifest
        except Bypass:
            return None

    def drain(self, timeout: float = 60.0) -> bool:
        """Waits until what was computed so far is stored, or lost. False if the time ran out first."""
        return self._store.queue.drain(timeout)

    def stats(self) -> statecache.CaptureStats:
        """Counts of the puts that were stored, dropped and failed."""
        return self._store.queue.stats()

    def refresh(self) -> None:
        """Forgets what is known of the model, so that the next call fingerprints it again."""
        self._identity = None

    @staticmethod
    def salted(salt: str) -> contextlib.AbstractContextManager[None]:
        """Within this, the thread's calls of `generate` share state only with calls of the same salt."""
        return salted(salt)

    def unwrap(self) -> None:
        """Gives the model its own `generate` back."""
        for name in _OVERRIDES:
            self._model.__dict__.pop(name, None)
        self._model.__dict__.pop("statecache", None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PrefixCache":
        twin = memo[id(self)] = PrefixCache(
            None, self._store, self._cache_types, self._storage, self._extra_identity, self._always_restore
        )
        twin._model = copy.deepcopy(self._model, memo)
        twin._has_prompt_tuning = self._has_prompt_tuning
        return twin

    def _bind(self) -> Binding:
        if self._has_prompt_tuning:
            raise Bypass("the model has prompt tuning")
        identity = None
        try:
            check_model(self._model)
            self._identity = reader = self._identity or Identity(self._model, self._extra_identity)
            identity = reader.read()
            if self._unusable and self._unusable[0] == identity:
                raise Bypass(self._unusable[1])
            self._binding = binding = self._binding_for(identity)
            return binding
        except Exception as error:
            # A model that surprises us must still generate.
            cause = str(error) if isinstance(error, Bypass) else f"examining the model raised {error!r}"
            if identity:
                self._unusable = (identity, cause)
            raise Bypass(cause) from error

    def _binding_for(self, identity: dict[str, Any]) -> Binding:
        old = self._binding
        # Other weights or adapters leave the cache's layout and the costs as they are.
        if old and old.identity["extra"] == identity["extra"] and old.device == self._model.device:
            if old.identity == identity:
                return old
            traits, costs = old.traits, old.costs
        else:
            traits = probe(self._model)
            costs = Costs(traits.forward_s, traits.resumes_stepwise)
        label = f"{self._model.config.model_type} {self._model.name_or_path}".strip()[:200]
        source = {
            "version": 1,
            "label": label if label.isprintable() else "transformers",
            "identity": identity,
        }
        try:
            described = traits.layout.describe(self._cache_types)
            manifest = statecache.Manifest(source | described | {"storage": self._storage})
        except statecache.Error as error:
            raise Bypass(f"the model's manifest is refused: {error}") from error
        for slot in traits.layout.slots:
            transfers_to(slot.device)  # now, since its check would count as the first read's time
        return Binding(identity, self._model.device, manifest, traits, costs)

    def _is_unchanged(self, binding: Binding, edits: int) -> bool:
        try:
            check_model(self._model)
            is_same = self._identity is not None and self._identity.read() == binding.identity
            return is_same and count_edits(self._model) == edits
        except Exception:  # as in _bind
            return False

    def _begin(self, call: _Call, *inputs: Any) -> Request:
        """Looks the prompts up. `inputs` are the last of a Request's arguments."""
        settings = (self._store, current_salt(), call.terms, call.number, self._always_restore)

        def request_for(binding: Binding, edits: int) -> Request:
            is_unchanged = functools.partial(self._is_unchanged, binding, edits)
            call.request = Request(self._model, binding, is_unchanged, *settings, *inputs)
            return call.request

        # Reading the weights is wasted while the daemon is away, so the last manifest asks if it is back.
        if self._binding and not self._store.is_answering:
            request = request_for(self._binding, -1)
            if not request.look_up():
                return request
            request.close()
            call.request = None
            self._store.is_answering = True
        binding = self._bind()
        request = request_for(binding, count_edits(self._model))
        self._store.is_answering = request.look_up()
        return request

    def _check_inputs_are_ours(self) -> None:
        """PEFT's prompt tuning takes this method over for a call, also when it is added after `wrap`."""
        if getattr(self._model.prepare_inputs_for_generation, "func", None) != self._prepare_inputs:
            raise Bypass("prompt tuning or other code has replaced the model's prepare_inputs_for_generation")

    def _bypass(self, cause: str) -> None:
        self.last = Reuse(bypass=cause)
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"statecache is bypassed: {cause}", BypassWarning, stacklevel=2)

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        terms = Terms.parse(kwargs.pop("statecache", None))
        call = _Call(self, kwargs, terms)
        token = _call.set(call)
        try:
            result = generate(*args, **kwargs)
            if call.request:
                call.request.finish()
            elif not call.has_prefilled:
                self._bypass("the call's decoding method has a prefill of its own")
            return result
        finally:
            _call.reset(token)
            if call.request:
                call.request.close()

    def _prefill(
        self,
        prefill: Callable[..., Any],
        /,
        input_ids: Any,
        config: Any,
        inputs: dict[str, Any],
        **kwargs: Any,
    ) -> Any:
        def plain_prefill() -> Any:
            return prefill(input_ids, config, inputs, **kwargs)

        call = _call.get()
        if call is None or call.owner is not self or call.has_prefilled:
            return plain_prefill()
        call.has_prefilled = True
        try:
            self._check_inputs_are_ours()
            check_arguments(call.arguments, config)
            check_inputs(self._model, inputs)
            request = self._begin(call, input_ids, config, inputs)
        except Bypass as bypass:
            self._bypass(str(bypass))
        else:
            outputs = request.prefill(plain_prefill)
            self.last = Reuse(request.prompt_tokens, request.restored_tokens)
            return outputs
        return plain_prefill()

    def _prepare_inputs(
        self, prepare: Callable[..., Any], /, input_ids: Any, *args: Any, **kwargs: Any
    ) -> Any:
        call = _call.get()
        if call and call.owner is self and call.request:
            call.request.before_step(input_ids, kwargs.get("cache"))
        return prepare(input_ids, *args, **kwargs)


def wrap(
    model: _Model,
    client: statecache.Client | None = None,
    *,
    cache_type: str | tuple[str, str] | None = None,
    transform: bool = False,
    max_error: float | None = None,
    identity: Mapping[str, str] | None = None,
    timeout: float = 1.0,
    always_restore: bool = False,
    max_queued_bytes: int = 4 << 30,
) -> _Model:
    """Makes `model.generate` restore the longest stored prefix, and store the prompt and the reply.

    It changes the model in place, gives it a `statecache` attribute (a `PrefixCache`), and returns it.
    Wrapping again replaces the settings. `generate` then also takes
    `statecache={"store": False, "time_to_live": seconds}`, with either or both.

    Args:
        model: A transformers model that can generate, or a PEFT model around one.
        client: Left out, the daemon at `STATECACHE_ADDRESS`, or else the user's default one.
        cache_type: What keys and values are stored as, such as "q8_0", or one for each. Left out, exact.
        transform: Tames outlier channels before quantizing. It needs `cache_type` or `max_error`.
        max_error: Stores keys and values in the smallest type within this relative RMS error.
        identity: Names what the model's hooks and patches compute. Without it, they bypass the cache.
        timeout: Seconds to wait for a lookup. A read gets this much more than computing would take.
        always_restore: Restore also where computing is estimated to be quicker.
        max_queued_bytes: The bound on copies that wait to be stored. Past it, puts are dropped.
    """
    outer: Any = getattr(model, "_orig_mod", model)  # torch.compile's shell leaves generate to the model
    inner = outer.get_base_model() if hasattr(outer, "get_base_model") else outer
    if not all(hasattr(inner, name) for name in _OVERRIDES):
        raise TypeError(f"a {type(inner).__name__} has no generate of transformers 5.27 or later to wrap")
    if not timeout > 0:
        raise ValueError(f"timeout is {timeout}, expected a positive number of seconds")
    cache_types = (cache_type, cache_type) if isinstance(cache_type, str) else cache_type
    if transform and not cache_types and max_error is None:
        raise ValueError("transform needs cache_type or max_error")
    storage = {"transform": transform, "max_error": max_error}
    # A trial manifest makes a bad setting an error now, and not a bypass later.
    statecache.Manifest(
        {
            "version": 1,
            "identity": {"weights": "trial", "extra": dict(identity or {})},
            "storage": storage,
            "tensors": [
                {"name": name, "role": name, "dtype": "f32", "shape": ["prefix_tokens"], "store": store}
                for name, store in zip(("key", "value"), cache_types or ("exact", "exact"), strict=True)
            ],
        }
    )

    if "statecache" in inner.__dict__:
        inner.statecache.unwrap()
    store = Store(client or statecache.Client(), timeout, max_queued_bytes)
    cache = PrefixCache(inner, store, cache_types, storage, dict(identity or {}), always_restore)
    configs = getattr(outer, "peft_config", {}).values()
    cache._has_prompt_tuning = any(config.is_prompt_learning for config in configs)
    for name, override in _OVERRIDES.items():
        own = getattr(inner, name)
        # A partial, unlike a closure, follows the model into a deep copy.
        setattr(inner, name, functools.update_wrapper(functools.partial(getattr(cache, override), own), own))
    inner.statecache = cache
    # Fingerprints and probes now, so that the first request doesn't wait for it.
    with contextlib.suppress(Bypass):
        cache._bind()
    return model
