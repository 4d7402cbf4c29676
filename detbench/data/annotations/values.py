"""Reads ids, numbers and boxes in the forms that labelling tools write."""

import math
import re
from typing import Any

Id = int | str


def canonical_id(value: Any) -> Id:
    """Make 7, 7.0 and "7" the same id."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    whole = re.fullmatch(r"\s*(-?\d{1,99})(\.0*)?\s*", str(value))
    return int(whole[1]) if whole else str(value)


def as_number(value: Any) -> float:
    """Return a number, which may be written as a string, or else NaN."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_box(value: Any) -> list[float] | None:
    box = [as_number(x) for x in value] if isinstance(value, list) else []
    return box if len(box) == 4 and sum(map(abs, box)) < 1e9 else None  # NaN fails that too.
