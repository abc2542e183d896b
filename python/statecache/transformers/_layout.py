"""The tensors of a model's DynamicCache, and the ways in and out of one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from ._bypass import Bypass

Tensors = dict[str, torch.Tensor]

DTYPES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_TOKEN_AXIS = 2
# Subclasses aren't welcome: they may keep state that we don't know of.
_KNOWN_LAYERS = (
    cache_utils.DummyLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
CACHE_CLASSES = (DynamicCache, *_KNOWN_LAYERS)


def are_finite(tensors: Tensors) -> bool:
    """A tensor's extremes show any NaN or infinity in it, in one pass."""
    extremes: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors.values():
        if tensor.numel():
            extremes.setdefault(tensor.device, []).extend(tensor.aminmax())
    return all(torch.stack(values).isfinite().all() for values in extremes.values())


@dataclass(frozen=True)
class Slot:
    """One tensor of one layer."""

    name: str
    role: str
    layer: int
    field: str  # the layer's attribute
    index: int | None  # into that attribute, for fixed state
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    window: int | None

    def get(self, cache: DynamicCache) -> torch.Tensor:
        value = getattr(cache.layers[self.layer], self.field)
        return value if self.index is None else value[self.index]

    def rows(self, tokens: int) -> int:
        return min(tokens, self.window - 1) if self.window else tokens

    def shape_at(self, tokens: int) -> tuple[int, ...]:
        if self.role == "state":
            return self.shape
        return (*self.shape[:_TOKEN_AXIS], self.rows(tokens), *self.shape[_TOKEN_AXIS + 1 :])


def _slots_of(number: int, layer: Any, tokens: int, is_latent: bool) -> Iterator[Slot]:
    if type(layer) not in _KNOWN_LAYERS:
        raise Bypass(f"the model's cache has a {type(layer).__name__}")
    parts: list[tuple[str, str, str, int | None]] = []
    if getattr(layer, "keys", None) is not None:
        if is_latent:
            parts += [("latent", "rows", "keys", None), ("rope", "rows", "values", None)]
        else:
            parts += [("key", "key", "keys", None), ("value", "value", "values", None)]
    for kind in ("conv", "recurrent"):
        for index, state in getattr(layer, f"{kind}_states", {}).items():
            if state is not None:
                parts.append((f"{kind}.{index}" if index else kind, "state", f"{kind}_states", index))
    for part, role, field, place in parts:
        tensor = getattr(layer, field) if place is None else getattr(layer, field)[place]
        window = None if role == "state" else getattr(layer, "sliding_window", None)
        name = f"layers.{number}.{part}"
        slot = Slot(
            name, role, number, field, place, tuple(tensor.shape), tensor.dtype, tensor.device, window
        )
        has_rows = role == "state" or (tensor.ndim == 4 and slot.shape == slot.shape_at(tokens))
        if tensor.dtype not in DTYPES or slot.shape[0] != 1 or not has_rows:
            raise Bypass(f"the model's {name} is {tensor.dtype} {list(slot.shape)} after {tokens} tokens")
        yield slot


class Layout:
    """Immutable."""

    def __init__(self, config: Any, sample: DynamicCache, tokens: int) -> None:
        """`sample` holds one sequence of that length."""
        self._config = config.get_text_config(decoder=True)
        is_latent = getattr(self._config, "kv_lora_rank", None) is not None
        self.slots = [
            slot
            for number, layer in enumerate(sample.layers)
            for slot in _slots_of(number, layer, tokens, is_latent)
        ]
        if not self.slots:
            raise Bypass("the model keeps nothing in its cache")
        self.has_state = any(slot.role == "state" for slot in self.slots)
        self.has_window = any(slot.window for slot in self.slots)
        self.has_rows = any(slot.role != "state" for slot in self.slots)

    def describe(self, cache_types: tuple[str, str] | None) -> dict[str, Any]:
        """The manifest's `tensors`. Fixed state stays exact."""
        stores = dict(zip(("keys", "values"), cache_types, strict=True)) if cache_types else {}
        tensors = []
        for slot in self.slots:
            shape: list[str | int] = ["batch", *slot.shape[1:]]
            spec: dict[str, Any] = {"name": slot.name, "role": slot.role, "dtype": DTYPES[slot.dtype]}
            if slot.role != "state":
                shape[_TOKEN_AXIS] = "prefix_tokens"
            if slot.window:
                spec["window"] = slot.window
            if slot.field in stores:
                spec["store"] = stores[slot.field]
            tensors.append(spec | {"shape": shape})
        return {"tensors": tensors}

    def allocate(self, tokens: int) -> Tensors:
        """Buffers for a read, each on its layer's device."""
        return {
            slot.name: torch.empty(slot.shape_at(tokens), dtype=slot.dtype, device=slot.device)
            for slot in self.slots
        }

    def extract(self, cache: DynamicCache, row: int, tokens: int, new_tokens: int | None = None) -> Tensors:
        """Views of one row of a batch, without its padding, and with only the latest rows if told."""
        tensors = {}
        for slot in self.slots:
            tensor = slot.get(cache)[row : row + 1]
            if slot.role != "state":
                rows = slot.rows(tokens if new_tokens is None else new_tokens)
                tensor = tensor.narrow(_TOKEN_AXIS, tensor.shape[_TOKEN_AXIS] - rows, rows)
            tensors[slot.name] = tensor
        return tensors

    def stack(self, sequences: Sequence[Mapping[str, torch.Tensor]], columns: int) -> Tensors:
        """Joins sequences into a batch that is padded on the left to that many columns."""
        batch = {}
        for slot in self.slots:
            parts = [sequence[slot.name] for sequence in sequences]
            if slot.role != "state":
                rows = slot.rows(columns)
                parts = [
                    torch.nn.functional.pad(part, (0, 0, rows - part.shape[_TOKEN_AXIS], 0)) for part in parts
                ]
            batch[slot.name] = torch.cat(parts)
        return batch

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self._config)

    def build(self, tensors: Mapping[str, torch.Tensor], columns: int) -> DynamicCache:
        """A cache that has seen that many columns. It takes the rows over, and copies fixed state."""
        cache = self.new_cache()
        for slot in self.slots:
            layer = cache.layers[slot.layer]
            tensor = tensors[slot.name].to(slot.device)
            if slot.field == "conv_states":
                layer.update_conv_state(tensor, slot.index)
            elif slot.field == "recurrent_states":
                layer.update_recurrent_state(tensor, slot.index)
                layer.has_previous_state[slot.index] = True
            else:
                if not layer.is_initialized:
                    layer.lazy_initialization(tensor, tensor)
                setattr(layer, slot.field, tensor)
        # Windows and fixed state don't show how many tokens they have seen.
        for layer in cache.layers:
            if hasattr(layer, "cumulative_length") and layer.is_initialized:
                layer.cumulative_length = columns
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(columns)
        return cache
