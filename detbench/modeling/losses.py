"""Reductions over padded slots."""

from torch import Tensor


def masked_sum(values: Tensor, valid: Tensor) -> Tensor:
    # values[valid] has a data-dependent shape, which a CUDA graph cannot hold.
    return values.masked_fill(~valid, 0).sum()
