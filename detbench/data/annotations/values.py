"""Reads ids, numbers, flags and boxes in the forms that labelling tools write."""

import math
import re
from typing import Any

from detbench.data.limits import MAX_MAGNITUDE

Id = int | str

Record = dict[str, Any]
"""An image, an annotation or a category, as the file has it."""

Problems = dict[str, list[Any]]
"""For each kind of repair, its description and the ids of the records. A `defaultdict(list)`."""


def canonical_id(value: Any) -> Id:
    """Make 7, 7.0 and "7" the same id."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    whole_number = re.fullmatch(r"\s*(-?\d{1,99})(\.0*)?\s*", str(value))
    return int(whole_number[1]) if whole_number else str(value)


def as_number(value: Any) -> float:
    """Return a number, which may be written as a string, or else NaN."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_flag(value: Any) -> bool:
    """Read a positive number, "true" or "yes" as True."""
    if not value:
        return False
    return as_number(value) > 0 or str(value).lower() in ("true", "yes")


def as_box(value: Any) -> list[float] | None:
    """Return a list of four plausible numbers, or else None."""
    if not isinstance(value, list) or len(value) != 4:
        return None
    box = [as_number(item) for item in value]
    is_plausible = sum(map(abs, box)) < MAX_MAGNITUDE  # False for NaN too
    return box if is_plausible else None
