"""A plain forward call that asks only for later logits, as evaluations make, and `score` on top of it."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_utils import slice_logits_to_keep

from ._batch import Batch
from ._bypass import MEDIA_TYPE_INPUTS, Bypass, check_plain_text
from ._costs import Costs
from ._probe import Traits, takes_positions
from ._request import Binding

_SHORT_PREFIX_TOKENS = 64
_BY_COLUMN = ("input_ids", "position_ids", *MEDIA_TYPE_INPUTS)
_KNOWN = {"input_ids", "position_ids", "attention_mask", "logits_to_keep", "use_cache", "return_dict"}


class NothingToSkip(Bypass):
    """The call is of the ordinary kind that can't gain from a cache, so it earns no warning."""


def named_arguments(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = list(inspect.signature(forward).parameters)[: len(args)] if args else []
    if len(names) < len(args) or kwargs.keys() & names:
        raise NothingToSkip("the call's arguments don't suit the model")
    return dict(zip(names, args, strict=True)) | dict(kwargs)


def _kept_columns(keep: Any, columns: int) -> tuple[int, Any]:
    """The first column whose logits are wanted, and the same wish for a pass that starts there."""
    if isinstance(keep, int):
        return (max(columns - keep, 0), keep) if keep > 0 else (0, keep)
    if not isinstance(keep, torch.Tensor) or not keep.numel() or keep.ndim not in (1, 2):
        return 0, keep
    if keep.dtype == torch.bool:
        wanted = keep.nonzero()[:, -1]
        first = int(wanted.min()) if len(wanted) and keep.shape[-1] == columns else 0
        return first, keep[..., first:]
    if keep.dtype not in (torch.int32, torch.int64) or not -columns <= keep.min() <= keep.max() < columns:
        return 0, keep
    first = int((keep % columns).min())
    return first, keep % columns - first


class ForwardCall:
    """Splits the call at the first column whose logits it wants. Making one raises Bypass if it can't."""

    def __init__(self, model: Any, arguments: Mapping[str, Any]) -> None:
        self._model, self._arguments = model, dict(arguments)
        ids = arguments.get("input_ids")
        if any(arguments.get(name) is not None for name in ("cache", "past_key_values")):
            raise NothingToSkip("the call gives its own cache")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
            raise NothingToSkip("the call has no input_ids")
        self.prefix_columns, self._keep = _kept_columns(arguments.get("logits_to_keep"), ids.shape[1])
        self.later_columns = ids.shape[1] - self.prefix_columns
        if not self.prefix_columns:
            raise NothingToSkip("the call asks for the logits of its first token; pass logits_to_keep")
        if model.training:
            raise NothingToSkip("the model is in training mode; call eval()")
        check_plain_text(model, arguments, _KNOWN)
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters()):
            raise Bypass("the call records gradients; make it within torch.no_grad()")
        hooks = torch.nn.modules.module
        if any(
            (
                model._forward_pre_hooks,
                model._forward_hooks,
                hooks._global_forward_pre_hooks,
                hooks._global_forward_hooks,
            )
        ):
            raise Bypass("a hook on the whole model would see a forward call in pieces")
        self._check_mask_and_positions(ids, arguments.get("attention_mask"), arguments.get("position_ids"))

    def _check_mask_and_positions(self, ids: torch.Tensor, mask: Any, positions: Any) -> None:
        mask = torch.ones_like(ids) if mask is None else mask
        if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
            raise Bypass("the call has a custom attention mask")
        later = mask[:, self.prefix_columns - 1 :].long()
        if not later[:, 0].all() or (later.diff() > 0).any():
            raise Bypass(
                "the attention mask has zeros that are neither before a row nor after its first logit"
            )
        self._adds_positions = positions is None and takes_positions(self._model)
        if self._adds_positions:
            # Left to themselves, some models would go on from the positions of an earlier call's images.
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            self._arguments["position_ids"] = positions
        self._length = ids.shape[1]
        if positions is None:
            return
        counted = mask.long().cumsum(1) - 1
        is_plain = (
            positions.ndim == 2 and positions.shape[0] in (1, len(ids)) and positions.shape[1] == ids.shape[1]
        )
        if not is_plain or ((positions != counted) & (mask != 0)).any():
            raise Bypass(
                "the call's positions don't count each row's tokens from 0; "
                "with left padding, pass position_ids"
            )
        self._length = int(positions.max()) + 1

    def _columns(self, begin: int, end: int) -> dict[str, Any]:
        inputs = dict(self._arguments)
        for name in _BY_COLUMN:
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][..., begin:end]
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = inputs["attention_mask"][:, :end]
        return inputs

    def check_gain(self, costs: Costs) -> None:
        """Even a hit costs a reading of the weights, and a miss a second one and a second pass."""
        tokens = self.prefix_columns * len(self._arguments["input_ids"])
        if tokens < _SHORT_PREFIX_TOKENS and tokens * costs.token_s < 2 * costs.forward_s:
            raise NothingToSkip("computing the call's few earlier tokens is quicker than a restore")

    def prefix(self, binding: Binding, always_restore: bool) -> Batch:
        traits, costs = binding.traits, binding.costs
        if not traits.gives_only_kept_logits:
            raise Bypass("the model returns something for every token, whatever logits_to_keep says")
        if self._adds_positions and not traits.counts_from_zero:
            raise Bypass("given no position_ids, the model doesn't count positions from 0")
        whole_s = costs.prefill_s(self.prefix_columns + self.later_columns)
        if traits.resumes_stepwise and not always_restore and costs.resume_s(self.later_columns) > whole_s:
            raise NothingToSkip("the model resumes a token at a time, which would take longer")
        inputs = self._columns(0, self.prefix_columns)
        return Batch(
            self._model,
            traits,
            inputs.pop("input_ids"),
            inputs,
            binding.rope,
            later_columns=self.later_columns,
            longest_tokens=self._length,
        )

    def finish(self, forward: Callable[..., Any], traits: Traits, cache: DynamicCache) -> Any:
        """Computes the later columns, and gives what the call would have given."""
        begin, end = self.prefix_columns, self.prefix_columns + self.later_columns

        def feed(begin: int, end: int, keep: Any) -> Any:
            own = {"cache": cache, "use_cache": True, "return_dict": True, "logits_to_keep": keep}
            return forward(**self._columns(begin, end) | own)

        if traits.resumes_stepwise:
            steps = [feed(*columns, 1) for columns in itertools.pairwise(range(begin, end + 1))]
            outputs = steps[-1]
            outputs.logits = slice_logits_to_keep(
                torch.cat([step.logits for step in steps], dim=1), self._keep
            )
        else:
            outputs = feed(begin, end, self._keep)

        def asks_for(name: str, config: Any) -> bool:
            asked = self._arguments.get(name)
            return bool(getattr(config, name, False) if asked is None else asked)

        if not asks_for("use_cache", self._model.config.get_text_config(decoder=True)):
            outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != "cache"})
        return outputs if asks_for("return_dict", self._model.config) else outputs.to_tuple()
