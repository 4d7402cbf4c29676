"""Reductions over padded slots."""

from torch import Tensor

from detbench.structures import SumAndCount


def masked_sum(values: Tensor, valid: Tensor) -> Tensor:
    """Sum the values where `valid` is true. The others may hold anything, even NaN."""
    # values[valid] has a data-dependent shape, which a CUDA graph cannot hold.
    return values.masked_fill(~valid, 0).sum()


def score_metrics(scores: Tensor, positive: Tensor, negative: Tensor) -> dict[str, SumAndCount]:
    """Return a classifier's mean foreground score on objects, and on the background."""
    scores = scores.detach()
    return {
        "positive_score": SumAndCount(masked_sum(scores, positive), positive.sum()),
        "negative_score": SumAndCount(masked_sum(scores, negative), negative.sum()),
    }
