"""Joins a model's `generate` and `forward` to statecache."""

import contextlib
import contextvars
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

import statecache

from .._outcome import new_request_number
from .._terms import Terms
from ._batch import Batch
from ._binder import Binder
from ._bypass import Bypass, BypassWarning, check_arguments, check_inputs, is_causal
from ._callables import is_override
from ._forward import ForwardCall, NothingToSkip, named_arguments
from ._replies import Replies
from ._request import Binding, Request, Settings
from ._salt import current_salt, salted
from ._score import batches_of, score_batch, token_ids
from ._store import Store
from ._turns import Turns

_Model = TypeVar("_Model")

_OVERRIDES = {
    "generate": "_generate",
    "forward": "_forward",
    "_replicate_for_data_parallel": "_replicate",
    "__getstate__": "_state",
    "_prefill": "_prefill",
    "prepare_inputs_for_generation": "_prepare_inputs",
}


@dataclass(frozen=True)
class Reuse:
    """What the cache did for one call. Each tuple has an entry for each row and beam."""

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
    replies: Replies | None = None


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


@contextlib.contextmanager
def _within(call: _Call) -> Iterator[None]:
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)
        if call.request:
            call.request.close()


def _remove_overrides(attributes: dict[str, Any], hidden: Mapping[str, bool]) -> None:
    for name, hides_attribute in hidden.items():
        if is_override(attributes.get(name)):
            override = attributes.pop(name)
            if hides_attribute:
                attributes[name] = override.args[0]
    attributes.pop("statecache", None)


class _StateForCopy(dict[str, Any]):
    """A shallow copy of the model gets no overrides, since they would run the original.
    A deep copy gets its own."""

    def __init__(self, attributes: dict[str, Any], hidden: Mapping[str, bool]) -> None:
        super().__init__(attributes)
        _remove_overrides(self, hidden)
        self._attributes = attributes

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self._attributes, memo)


class PrefixCache:
    """A wrapped model's `statecache` attribute. `wrap` makes it."""

    last: Reuse
    """The latest call of `generate` that got through its prefill, or of the model itself, on any thread."""

    def __init__(self, model: Any, store: Store, binder: Binder, turns: Turns, always_restore: bool) -> None:
        self.last = Reuse()
        self._model, self._store, self._binder, self._turns = model, store, binder, turns
        self._always_restore = always_restore
        # Whether each override hides an attribute of the instance, such as accelerate's forward.
        self._hidden = {name: name in vars(model) for name in _OVERRIDES}
        self._is_unwrapped = False
        self._warned: set[str] = set()

    @property
    def manifest(self) -> statecache.Manifest | None:
        """The manifest of the model as it is now, or None if it bypasses the cache.

        Where rope scaling follows the prompt's length, it is the one for short prompts.
        """
        try:
            with _within(_Call(self, {}, Terms(), has_prefilled=True)):
                return next(iter(self._bind().manifests.values()))
        except Bypass:
            return None

    def score(
        self, context: Sequence[int], continuations: Sequence[Sequence[int]], *, batch_size: int = 16
    ) -> list[float]:
        """The log-probability of each continuation after the context, summed over its tokens.

        All are token ids. The context is restored or computed once.
        Up to `batch_size` continuations run together.
        """
        if self._binder.has_prompt_tuning:
            raise ValueError("score can't apply the model's prompt tuning")
        if self._model.config.is_encoder_decoder or not is_causal(self._model):
            raise ValueError("score needs a causal model without an encoder")
        start = token_ids("context", context)
        choices = [token_ids(f"continuations[{place}]", each) for place, each in enumerate(continuations)]
        # Padding would lengthen the shorter ones, and with that change rope, or a model that we don't know.
        may_pad = self._binder.latest is not None and not self._binder.latest.rope.follows_length
        scores: dict[int, float] = {}
        for places in batches_of(choices, batch_size, may_pad=may_pad):
            if scores:
                self.drain(self._store.timeout)  # so that this batch finds the context
            batch = score_batch(self._model, start, [choices[place] for place in places])
            scores.update(zip(places, batch, strict=True))
        return [scores[place] for place in range(len(choices))]

    def drain(self, timeout: float = 60.0) -> bool:
        """Waits until what was computed so far is stored, or lost. False if the time ran out first."""
        return self._store.queue.drain(timeout)

    def stats(self) -> statecache.CaptureStats:
        """Counts of the puts that were stored, dropped and failed."""
        return self._store.queue.stats()

    def refresh(self) -> None:
        """Forgets what is known of the model, so that the next call fingerprints it again."""
        self._binder.forget()

    @staticmethod
    def salted(salt: str) -> contextlib.AbstractContextManager[None]:
        """Within this, the thread's calls share state only with calls of the same salt."""
        return salted(salt)

    def unwrap(self) -> None:
        """Gives the model its own `generate` and `forward` back."""
        self._is_unwrapped = True  # other code may have wrapped our forward in its own
        _remove_overrides(vars(self._model), self._hidden)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PrefixCache":
        twin = memo[id(self)] = copy.copy(self)
        twin.last, twin._warned = Reuse(), set()
        twin._model = copy.deepcopy(self._model, memo)
        twin._binder = self._binder.for_copy(twin._model)
        return twin

    def _bind(self) -> Binding:
        binding = self._binder.bind()
        if binding.traits.layout.needs_checkpoints:
            self._turns.read_template(self._model)
        return binding

    def _begin(self, call: _Call, batch_for: Callable[[Binding], Batch], predictions: int) -> Request:
        """Looks the prompts up."""
        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        turns = self._turns if predictions else None
        settings = Settings(
            current_salt(), call.terms, call.number, self._always_restore, predictions, positions, turns
        )

        def request_for(binding: Binding) -> Request:
            batch = batch_for(binding)
            is_unchanged = self._binder.watch(binding, batch.regime)
            call.request = Request(binding, self._store, settings, batch, is_unchanged)
            return call.request

        # Reading the weights is wasted while the daemon is away, so the last manifest asks if it is back.
        if self._binder.latest and not self._store.is_answering:
            request = request_for(self._binder.latest)
            if not request.look_up():
                return request
            request.close()
            call.request = None
            self._store.is_answering = True
        request = request_for(self._bind())
        self._store.is_answering = request.look_up()
        return request

    def _own_call(self) -> _Call | None:
        call = _call.get()
        return call if call and call.owner is self else None

    def _check_inputs_are_ours(self) -> None:
        """PEFT's prompt tuning takes this method over for a call, also when it is added after `wrap`."""
        if getattr(self._model.prepare_inputs_for_generation, "func", None) != self._prepare_inputs:
            raise Bypass("prompt tuning or other code has replaced the model's prepare_inputs_for_generation")

    def _bypass(self, cause: str) -> None:
        self.last = Reuse(bypass=cause)
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"statecache is bypassed: {cause}", BypassWarning, stacklevel=2)

    def _replicate(self, replicate: Callable[[], Any], /) -> Any:
        """DataParallel copies the model's attributes, and ours would run the original on the wrong device."""
        replica = replicate()
        _remove_overrides(vars(replica), self._hidden)
        return replica

    def _state(self, get_state: Callable[[], dict[str, Any]], /) -> dict[str, Any]:
        return _StateForCopy(get_state(), self._hidden)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._hidden["forward"]:
            forward = functools.partial(type(self._model).forward, self._model)  # it may be patched later
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or self._is_unwrapped:
            return forward(*args, **kwargs)
        watched = functools.partial(self._binder.run, forward)
        if self._own_call():
            return watched(*args, **kwargs)
        call = _Call(self, kwargs, Terms.parse(kwargs.pop("statecache", None)), has_prefilled=True)
        try:
            split = ForwardCall(self._model, named_arguments(forward, args, kwargs))
            if self._binder.latest and not self._always_restore:
                split.check_gain(self._binder.latest.costs)
            if not is_override(self._model.forward):
                raise Bypass("other code has replaced the model's forward since wrap")
            with _within(call):
                request = self._begin(call, lambda binding: split.prefix(binding, self._always_restore), 0)
                batch, layout = request.batch, request.traits.layout
                tokens = tuple(len(row.prompt) + split.later_columns for row in batch.rows)
                if not request.is_answered:
                    self.last = Reuse(tokens, request.restored_tokens)
                    return watched(*args, **kwargs)
                cache, _ = request.prefill(lambda: batch.feed(layout.new_cache(), 0, batch.columns))
                request.save_prompts(cache)
                self.last = Reuse(tokens, request.restored_tokens)
                return split.finish(watched, request.traits, cache)
        except NothingToSkip as cause:
            self.last = Reuse(bypass=str(cause))
        except Bypass as bypass:
            self._bypass(str(bypass))
        return watched(*args, **kwargs)

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(self, kwargs, Terms.parse(kwargs.pop("statecache", None)))
        with _within(call):
            result = generate(*args, **kwargs)
            if call.replies:
                call.replies.finish()
            elif not call.has_prefilled:
                self._bypass("the call's decoding method has a prefill of its own")
            return result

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

        def batch_for(binding: Binding) -> Batch:
            chunk = config.prefill_chunk_size
            return Batch(self._model, binding.traits, input_ids, inputs, binding.rope, chunk_tokens=chunk)

        call = self._own_call()
        if call is None or call.has_prefilled:
            return plain_prefill()
        call.has_prefilled = True
        try:
            self._check_inputs_are_ours()
            check_arguments(call.arguments, config)
            check_inputs(self._model, call.arguments, inputs)
            request = self._begin(call, batch_for, max(config.max_length - input_ids.shape[1], 1))
        except Bypass as bypass:
            self._bypass(str(bypass))
        else:
            cache, outputs = request.prefill(plain_prefill)
            inputs["cache"] = cache
            call.replies = Replies(request, cache, input_ids, config)
            self.last = Reuse(tuple(len(row.prompt) for row in request.batch.rows), request.restored_tokens)
            return outputs
        return plain_prefill()

    def _prepare_inputs(
        self, prepare: Callable[..., Any], /, input_ids: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (call := self._own_call()) and call.replies:
            call.replies.before_step(input_ids, kwargs.get("cache"))
        return prepare(input_ids, *args, **kwargs)


def wrap(
    model: _Model,
    client: statecache.Client | None = None,
    *,
    cache_type: str | tuple[str, str] | None = None,
    transform: bool = False,
    max_error: float | None = None,
    identity: Mapping[str, str] | None = None,
    tokenizer: Any = None,
    timeout: float = 1.0,
    always_restore: bool = False,
    max_queued_bytes: int = 4 << 30,
) -> _Model:
    """Makes `model.generate` restore the longest stored prefix, and store the prompt and the reply.
    A forward call with `logits_to_keep` restores and stores the tokens before those logits.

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
        tokenizer: Its chat template shows where a next turn will part from a prompt. Left out, the one that
            is on disk beside the model.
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
    has_prompt_tuning = any(
        config.is_prompt_learning for config in getattr(outer, "peft_config", {}).values()
    )
    binder = Binder(inner, cache_types, storage, dict(identity or {}), has_prompt_tuning)
    cache = PrefixCache(inner, store, binder, Turns(tokenizer), always_restore)
    for name, override in _OVERRIDES.items():
        own = getattr(inner, name)
        # A partial, unlike a closure, follows the model into a deep copy.
        setattr(inner, name, functools.update_wrapper(functools.partial(getattr(cache, override), own), own))
    inner.statecache = cache
    # Fingerprints and probes now, so that the first request doesn't wait for it.
    _ = cache.manifest
    return model
