"""Student's t interval for the mean of a few values."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

CONFIDENCE = 0.95
_BISECTIONS = 60  # more than a float has bits


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the confidence interval of the mean, or None for one value, which has no spread."""
    if len(values) < 2:
        return None
    standard_error = stdev(values) / math.sqrt(len(values))
    margin = critical_t(len(values) - 1) * standard_error
    mean = fmean(values)
    return mean - margin, mean + margin


def critical_t(degrees: int) -> float:
    """Return the t for which [-t, t] holds `CONFIDENCE` of Student's distribution."""
    low = 0.0
    high = math.pi / 2
    for _ in range(_BISECTIONS):
        angle = (low + high) / 2
        if _central_probability(angle, degrees) < CONFIDENCE:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees) * math.tan(low)


def _central_probability(angle: float, degrees: int) -> float:
    """Return the probability of |T| < sqrt(degrees) * tan(angle).

    For whole degrees of freedom, it is a finite series in powers of the angle's cosine.
    """
    cosine = math.cos(angle)
    is_odd = degrees % 2 == 1
    term = cosine if is_odd else 1.0
    series = 0.0
    for power in range(degrees % 2, degrees - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    probability = math.sin(angle) * series
    return (angle + probability) * 2 / math.pi if is_odd else probability
