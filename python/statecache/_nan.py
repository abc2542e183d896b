"""Finds NaN in state. The first writer wins, so one faulty replica's NaN would reach all the others."""

from typing import Any

import torch

_COMPUTED_NANS = 4  # a quiet one and one of all ones, with either sign


def has_nan(values: Any) -> Any:
    """For a torch tensor of floats. The answer is a tensor on the same device, so asking doesn't wait."""
    if values.element_size() == 1:  # fp8 has no reductions
        return values.isnan().any()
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
