"""Finds NaN in state. The first writer wins, so one faulty replica's NaN would reach all the others."""

from typing import Any

import torch

_COMPUTED_NANS = 4  # a quiet one and one of all ones, with either sign


def has_nan(values: Any) -> Any:
    """For a torch tensor of floats. The answer is a tensor on the same device, so asking doesn't wait."""
    if values.element_size() == 1:  # fp8 has no reductions
        return values.isnan().any()
    if values.is_cpu:
        # torch would start a second team of threads, which then competes with the model's for its cores.
        # Read as an integer, a NaN of either sign is greater than the infinity of that sign.
        integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()]
        infinities = torch.tensor([torch.inf, -torch.inf], dtype=values.dtype)
        bits, limits = (each.view(integers).numpy() for each in (values, infinities))
        unsigned = f"u{bits.itemsize}"
        return torch.tensor(bits.max() > limits[0] or bits.view(unsigned).max() > limits.view(unsigned)[1])
    # A maximum carries NaN along, and needs no second tensor of that size.
    return values.amax().isnan()


def has_nan_unless_f32(values: Any) -> bool:
    """For a flat tensor that may really hold recurrent f32 state. Read as 16-bit floats, each value's low
    half is random bits, and some are NaN: many different ones, where arithmetic makes only a few."""
    if not has_nan(values):
        return False
    if values.element_size() != 2 or has_nan(values[1::2]):
        return True
    return len(values.view(torch.int16)[values.isnan()].unique()) <= _COMPUTED_NANS
