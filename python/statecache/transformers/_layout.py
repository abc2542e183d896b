"""The tensors of a model's DynamicCache, and the ways in and out of one."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from ._bypass import Bypass
from ._slots import Overlap, PendingGroup, PooledRows, Slot, TokenRows

Tensors = dict[str, torch.Tensor]
GroupSizes = Mapping[tuple[int, str], int]  # the tokens in a pooled row, by layer and stream

DTYPES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_STATE_DTYPES = DTYPES | {torch.int32: "i32", torch.int64: "i64"}  # n-gram embeddings keep token ids
# Subclasses aren't welcome: they may keep state that we don't know of.
_KNOWN_LAYERS = (
    cache_utils.DummyLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.DynamicCompressedLayer,
    cache_utils.DynamicSlidingWindowCompressedLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
CACHE_CLASSES = (DynamicCache, *_KNOWN_LAYERS)


def are_finite(tensors: Tensors) -> bool:
    """A tensor's extremes show any NaN or infinity in it, in one pass."""
    extremes: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors.values():
        if tensor.numel() and tensor.is_floating_point():
            extremes.setdefault(tensor.device, []).extend(tensor.aminmax())
    return all(torch.stack(values).isfinite().all() for values in extremes.values())


class _Sample:
    """One layer of a cache that holds one sequence of `tokens` tokens."""

    def __init__(self, number: int, layer: Any, tokens: int) -> None:
        if type(layer) not in _KNOWN_LAYERS:
            raise Bypass(f"the model's cache has a {type(layer).__name__}")
        self._number, self._layer, self._tokens = number, layer, tokens

    def _refusal(self, part: str, tensor: torch.Tensor) -> Bypass:
        found = f"{tensor.dtype} {list(tensor.shape)}"
        return Bypass(f"the model's layers.{self._number}.{part} is {found} after {self._tokens} tokens")

    def _fields(
        self, part: str, role: str, field: str, index: int | str | None, tensor: torch.Tensor
    ) -> dict[str, Any]:
        if tensor.dtype not in (_STATE_DTYPES if role == "state" else DTYPES) or tensor.shape[0] != 1:
            raise self._refusal(part, tensor)
        place = {
            "name": f"layers.{self._number}.{part}",
            "layer": self._number,
            "field": field,
            "index": index,
        }
        return place | {
            "role": role,
            "shape": tuple(tensor.shape),
            "dtype": tensor.dtype,
            "device": tensor.device,
        }

    def attention(self, is_latent: bool, is_compressed: bool) -> Iterator[Slot]:
        keys = getattr(self._layer, "keys", None)
        if keys is None:
            return
        parts = [("latent", "rows"), ("rope", "rows")] if is_latent else [("key", "key"), ("value", "value")]
        values = self._layer.values
        # Models without compression have stored equal keys and values twice, and would lose that state.
        are_equal = is_compressed and bool(keys.any()) and torch.equal(keys, values)
        width = values.shape[-1] if are_equal or values.shape == (*keys.shape[:-1], 0) else None
        window = getattr(self._layer, "sliding_window", None)
        for (part, role), field in zip(
            parts, ["keys", "values"] if width is None else ["keys"], strict=False
        ):
            tensor = getattr(self._layer, field)
            slot = TokenRows(
                **self._fields(part, role, field, None, tensor), window=window, values_width=width
            )
            if tensor.ndim != 4 or slot.shape != slot.shape_at(self._tokens):
                raise self._refusal(part, tensor)
            yield slot

    def fixed_state(self) -> Iterator[Slot]:
        for kind in ("conv", "recurrent"):
            for index, state in getattr(self._layer, f"{kind}_states", {}).items():
                if state is not None:
                    part = f"{kind}.{index}" if index else kind
                    yield Slot(**self._fields(part, "state", f"{kind}_states", index, state))

    def streams(self, group_sizes: GroupSizes) -> Iterator[Slot]:
        for name, rows in getattr(self._layer, "compressed_states", {}).items():
            group = group_sizes.get((self._number, name))
            if not group or rows.ndim != 3 or rows.shape[1] != -(-self._tokens // group):
                raise self._refusal(name, rows)
            yield PooledRows(
                **self._fields(name, "rows", "compressed_states", name, rows), group_tokens=group
            )
            tail = self._layer.compression_tails.get(name)
            if tail is None:
                if group > 1:
                    raise Bypass("the model keeps state outside its cache")
                continue
            if tail.ndim != 3 or tail.shape[1] < group:
                raise self._refusal(f"{name}.pending", tail)
            place = ("state", "compression_tails", name)
            if tail.shape[1] > group:
                yield Overlap(**self._fields(f"{name}.overlap", *place, tail[:, :-group]))
            yield PendingGroup(**self._fields(f"{name}.pending", *place, tail), group_tokens=group)


class Layout:
    """Immutable."""

    def __init__(self, config: Any, sample: DynamicCache, tokens: int, group_sizes: GroupSizes) -> None:
        """`sample` holds one sequence of that length."""
        self._config = config.get_text_config(decoder=True)
        is_latent = (
            self._config.to_dict().get("kv_lora_rank") is not None
        )  # the attribute may refuse to be read
        self.is_compressed = bool(group_sizes)
        self.slots: list[Slot] = []
        for number, layer in enumerate(sample.layers):
            found = _Sample(number, layer, tokens)
            self.slots += found.attention(is_latent, self.is_compressed)
            self.slots += [*found.fixed_state(), *found.streams(group_sizes)]
        if not self.slots:
            raise Bypass("the model keeps nothing in its cache")
        self.has_state = any(slot.role == "state" for slot in self.slots)
        self.has_window = any(isinstance(slot, TokenRows) and slot.window for slot in self.slots)
        self.has_rows = any(slot.role != "state" for slot in self.slots)
        self.needs_checkpoints = self.has_state or self.has_window

    def describe(self, cache_types: tuple[str, str] | None) -> dict[str, Any]:
        """The manifest's `tensors`. Fixed state stays exact, and so do the keys by which an indexer picks."""
        stores = dict(zip(("keys", "values"), cache_types, strict=True)) if cache_types else {}
        tensors = []
        for slot in self.slots:
            spec: dict[str, Any] = {"name": slot.name, "role": slot.role, "dtype": _STATE_DTYPES[slot.dtype]}
            if isinstance(slot, TokenRows) and slot.window:
                spec["window"] = slot.window
            is_history = isinstance(slot, PooledRows) and slot.index != "indexer"
            if store := stores.get("keys" if is_history else slot.field):
                spec["store"] = store
            tensors.append(spec | {"shape": slot.axes()})
        return {"tensors": tensors}

    def allocate(self, tokens: int) -> Tensors:
        """Buffers for a read, each on its layer's device."""
        return {
            slot.name: torch.empty(slot.shape_at(tokens), dtype=slot.dtype, device=slot.device)
            for slot in self.slots
        }

    def extract(self, cache: DynamicCache, row: int, tokens: int, stored_tokens: int = 0) -> Tensors:
        """Views of one row of a batch, without its padding and the rows of its stored prefix."""
        return {
            slot.name: slot.take(slot.whole(cache.layers[slot.layer])[row : row + 1], tokens, stored_tokens)
            for slot in self.slots
        }

    def place(self, batch: Tensors, rows: int, row: int, sequence: Tensors, columns: int) -> None:
        """Copies a sequence into a batch of that many rows, which is padded on the left to that many columns.
        The first call allocates the batch's tensors."""
        for slot in self.slots:
            part = slot.widen(sequence[slot.name], columns)
            if slot.name not in batch:
                batch[slot.name] = part.new_empty((rows, *part.shape[1:]))
            batch[slot.name][row : row + 1] = part

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self._config)

    def build(self, tensors: Mapping[str, torch.Tensor], columns: int) -> DynamicCache:
        """A cache that has seen that many columns. The model's work on it leaves the tensors as they are."""
        cache = self.new_cache()
        for slot in self.slots:
            slot.put(cache.layers[slot.layer], tensors[slot.name].to(slot.device), columns)
        # Windows and fixed state don't show how many tokens they have seen.
        for layer in cache.layers:
            if hasattr(layer, "cumulative_length") and layer.is_initialized:
                layer.cumulative_length = columns
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(columns)
        return cache

    def copy(self, cache: DynamicCache, tokens: int) -> DynamicCache:
        """Of one sequence's cache. Each can then go on by itself."""
        return self.build(self.extract(cache, 0, tokens), tokens)
