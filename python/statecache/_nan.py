"""Finds NaN in state. The first writer wins, so one faulty replica's NaN would reach all the others."""

from typing import Any


def has_nan(values: Any) -> Any:
    """For a torch tensor of floats. The answer is a tensor on the same device, so asking doesn't wait."""
    if values.element_size() == 1:  # fp8 has no reductions
        return values.isnan().any()
    # A maximum carries NaN along, and needs no second tensor of that size.
    return values.amax().isnan()
