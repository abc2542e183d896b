"""The kinds of tensor in a layer of a DynamicCache, and how each grows with the prompt."""

from dataclasses import dataclass
from typing import Any

import torch

Axis = str | int | dict[str, int]  # as a manifest writes it


def _pad(tensor: torch.Tensor, before: int, after: int) -> torch.Tensor:
    """A copy, with zero rows added along the axis before the last."""
    return torch.nn.functional.pad(tensor, (0, 0, before, after))


@dataclass(frozen=True)
class Slot:
    """One tensor of one layer. Here it is fixed state, and the subclasses have a row axis before the last."""

    name: str
    role: str
    layer: int
    field: str  # the layer's attribute
    index: int | str | None  # into that attribute
    shape: tuple[int, ...]  # in the sample
    dtype: torch.dtype
    device: torch.device

    def whole(self, layer: Any) -> torch.Tensor:
        value = getattr(layer, self.field)
        return value if self.index is None else value[self.index]

    def axes(self) -> list[Axis]:
        return ["batch", *self.shape[1:]]

    def shape_at(self, tokens: int) -> tuple[int, ...]:
        return self.shape

    def take(self, tensor: torch.Tensor, tokens: int, stored_tokens: int) -> torch.Tensor:
        """A view of what a sequence of that length adds to its stored prefix, without padding."""
        return tensor

    def widen(self, tensor: torch.Tensor, columns: int) -> torch.Tensor:
        """What `take` gave, as a row of a batch that is padded on the left to that many columns."""
        return tensor

    def put(self, layer: Any, tensor: torch.Tensor, columns: int) -> None:
        """Copies whatever the model goes on to write in place."""
        if self.field == "conv_states":
            layer.update_conv_state(tensor, self.index)
        else:
            layer.update_recurrent_state(tensor, self.index)
            layer.has_previous_state[self.index] = True


@dataclass(frozen=True)
class TokenRows(Slot):
    """Keys, values or latents: a row for each column, after the padding."""

    window: int | None
    values_width: int | None  # set if the values need no slot, as they equal these keys or have no width

    def _rows(self, tokens: int) -> int:
        return min(tokens, self.window - 1) if self.window else tokens

    def axes(self) -> list[Axis]:
        return ["batch", self.shape[1], "prefix_tokens", self.shape[3]]

    def shape_at(self, tokens: int) -> tuple[int, ...]:
        return (*self.shape[:2], self._rows(tokens), *self.shape[3:])

    def take(self, tensor: torch.Tensor, tokens: int, stored_tokens: int) -> torch.Tensor:
        rows = self._rows(tokens - stored_tokens)
        return tensor.narrow(2, tensor.shape[2] - rows, rows)

    def widen(self, tensor: torch.Tensor, columns: int) -> torch.Tensor:
        padding = self._rows(columns) - tensor.shape[2]
        return _pad(tensor, padding, 0) if padding else tensor

    def put(self, layer: Any, tensor: torch.Tensor, columns: int) -> None:
        if not layer.is_initialized:
            layer.lazy_initialization(tensor, tensor)
        setattr(layer, self.field, tensor)
        if self.values_width is not None:
            layer.values = tensor[..., : self.values_width]


@dataclass(frozen=True)
class PooledRows(Slot):
    """Compressed history or an indexer's keys: a row for each whole group of tokens, before any padding.
    The cache also has a row for the unfinished group, which the model masks and later overwrites."""

    group_tokens: int

    def axes(self) -> list[Axis]:
        rows: Axis = "prefix_tokens" if self.group_tokens == 1 else {"prefix_tokens_div": self.group_tokens}
        return ["batch", rows, self.shape[2]]

    def shape_at(self, tokens: int) -> tuple[int, ...]:
        return (1, tokens // self.group_tokens, self.shape[2])

    def take(self, tensor: torch.Tensor, tokens: int, stored_tokens: int) -> torch.Tensor:
        return tensor[:, stored_tokens // self.group_tokens : tokens // self.group_tokens]

    def widen(self, tensor: torch.Tensor, columns: int) -> torch.Tensor:
        return _pad(tensor, 0, -(-columns // self.group_tokens) - tensor.shape[1])

    def put(self, layer: Any, tensor: torch.Tensor, columns: int) -> None:
        layer.compressed_states[self.index] = self.widen(tensor, columns)


@dataclass(frozen=True)
class Overlap(Slot):
    """The last whole group's tokens, which the next group is pooled with. They start the cache's tail."""

    def take(self, tensor: torch.Tensor, tokens: int, stored_tokens: int) -> torch.Tensor:
        return tensor[:, : self.shape[1]]

    def put(self, layer: Any, tensor: torch.Tensor, columns: int) -> None:
        layer.compression_tails[self.index] = tensor


@dataclass(frozen=True)
class PendingGroup(Slot):
    """The tokens that aren't pooled yet. They end the cache's tail, with zeros up to a whole group."""

    group_tokens: int

    def axes(self) -> list[Axis]:
        return ["batch", {"prefix_tokens_rem": self.group_tokens}, self.shape[2]]

    def shape_at(self, tokens: int) -> tuple[int, ...]:
        return (1, tokens % self.group_tokens, self.shape[2])

    def take(self, tensor: torch.Tensor, tokens: int, stored_tokens: int) -> torch.Tensor:
        return tensor.narrow(1, tensor.shape[1] - self.group_tokens, tokens % self.group_tokens)

    def widen(self, tensor: torch.Tensor, columns: int) -> torch.Tensor:
        return _pad(tensor, 0, self.group_tokens - tensor.shape[1])

    def put(self, layer: Any, tensor: torch.Tensor, columns: int) -> None:
        overlap = layer.compression_tails.get(self.index, tensor[:, :0])
        layer.compression_tails[self.index] = torch.cat([overlap, self.widen(tensor, columns)], dim=1)
