"""Keeps a model's manifests and traits in step with the model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import statecache

from ._bypass import Bypass, check_model
from ._costs import Costs
from ._identity import Identity, count_edits
from ._probe import Traits, probe
from ._request import Binding
from ._rope import Regime, Rope
from ._store import transfers_to


def _length_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
    """Of the longest sequence at the end of a forward pass, as rope sees it."""
    if (positions := kwargs.get("position_ids")) is not None:
        return int(positions.max()) + 1
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    fed = next((each.shape[1] for each in inputs if isinstance(each, torch.Tensor)), 0)
    return int(fed + (0 if cache is None else cache.get_seq_length()))


class Binder:
    """Threads may share it."""

    def __init__(
        self,
        model: Any,
        cache_types: tuple[str, str] | None,
        storage: dict[str, Any],
        identity: Mapping[str, str],
        has_prompt_tuning: bool,
    ) -> None:
        self._model = model
        self._cache_types, self._storage, self._extra_identity = cache_types, storage, identity
        self.has_prompt_tuning = has_prompt_tuning
        self.latest: Binding | None = None
        self._identity: Identity | None = None
        self._unusable: tuple[dict[str, Any], str] | None = None  # an identity that failed its probe, and why

    def for_copy(self, model: Any) -> "Binder":
        return Binder(model, self._cache_types, self._storage, self._extra_identity, self.has_prompt_tuning)

    def forget(self) -> None:
        self._identity = self._unusable = None

    def bind(self) -> Binding:
        """Reads all the weights."""
        if self.has_prompt_tuning:
            raise Bypass("the model has prompt tuning")
        identity = None
        try:
            check_model(self._model)
            self._identity = reader = self._identity or Identity(self._model, self._extra_identity)
            identity = reader.read()
            if self._unusable and self._unusable[0] == identity:
                raise Bypass(self._unusable[1])
            self.latest = binding = self._binding_for(identity)
            return binding
        except Exception as error:
            # A model that surprises us must still generate.
            cause = str(error) if isinstance(error, Bypass) else f"examining the model raised {error!r}"
            if identity:
                self._unusable = (identity, cause)
            raise Bypass(cause) from error

    def watch(self, binding: Binding, regime: Regime) -> Callable[[], bool]:
        """Gives a test of whether the model has stayed as it is now. That reads all the weights."""
        edits, other_passes = count_edits(self._model), binding.rope.passes_outside(regime, ended=True)

        def is_unchanged() -> bool:
            try:
                check_model(self._model)
                is_same = self._identity is not None and self._identity.read() == binding.identity
                is_same = is_same and count_edits(self._model) == edits
                return is_same and binding.rope.passes_outside(regime, ended=False) == other_passes
            except Exception:  # as in bind
                return False

        return is_unchanged

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Makes a forward pass, so that `watch` knows of it."""
        if self.latest is None or not self.latest.rope.follows_length:
            return forward(*args, **kwargs)
        with self.latest.rope.forward_pass(_length_of(args, kwargs)):
            return forward(*args, **kwargs)

    def _binding_for(self, identity: dict[str, Any]) -> Binding:
        old = self.latest
        # Other weights or adapters leave the cache's layout and the costs as they are.
        if old and old.identity["extra"] == identity["extra"] and old.device == self._model.device:
            if old.identity == identity:
                return old
            rope, traits, costs = old.rope, old.traits, old.costs
        else:
            rope, traits = Rope(self._model), probe(self._model)
            costs = Costs(traits.forward_s, traits.resumes_stepwise)
        manifests = {regime.name: self._manifest_for(identity, traits, regime) for regime in rope.regimes}
        for slot in traits.layout.slots:
            transfers_to(slot.device)  # now, since its check would count as the first read's time
        return Binding(identity, self._model.device, rope, manifests, traits, costs)

    def _manifest_for(self, identity: dict[str, Any], traits: Traits, regime: Regime) -> statecache.Manifest:
        label = f"{self._model.config.model_type} {self._model.name_or_path}".strip()[:200]
        if regime.name:
            identity = identity | {"extra": identity["extra"] | {"rope_regime": regime.name}}
        source = {
            "version": 1,
            "label": label if label.isprintable() else "transformers",
            "identity": identity,
        }
        try:
            described = traits.layout.describe(self._cache_types)
            return statecache.Manifest(source | described | {"storage": self._storage})
        except statecache.Error as error:
            raise Bypass(f"the model's manifest is refused: {error}") from error
