"""Reductions over padded slots."""

from torch import Tensor


def masked_sum(values: Tensor, valid: Tensor) -> Tensor:
    """Sum the values where `valid` is true. The others may hold anything, even NaN."""
    # values[valid] has a data-dependent shape, which a CUDA graph cannot hold.
    return values.masked_fill(~valid, 0).sum()
