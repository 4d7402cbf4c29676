"""Reductions over padded slots."""

from torch import Tensor

from detbench.structures import SumAndCount


def masked_sum(values: Tensor, valid: Tensor) -> Tensor:
    """Sum the values where `valid` is true. The others may hold anything, even NaN."""
    # values[valid] has a data-dependent shape, which a CUDA graph cannot hold.
    return values.masked_fill(~valid, 0).sum()


def masked_mean(values: Tensor, valid: Tensor) -> SumAndCount:
    """Return a metric: the mean of the values where `valid` is true, without a gradient."""
    return SumAndCount(masked_sum(values.detach(), valid), valid.sum())
