"""Lays out charts with a row of dots for each group of values, which a template draws as SVG."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from detbench.errors import shortened
from detbench.report.charts import WIDTH, round_step

_ROW_HEIGHT = 46
_MIN_SPAN = 1.0  # of the axis, so that equal values have one too
_MAX_LABEL_LENGTH = 44


class DotRow(NamedTuple):
    label: str
    colour: int
    values: dict[str, float]  # by the name in each one's tooltip
    interval: tuple[float, float] | None = None


class PlacedRow(NamedTuple):
    label: str
    colour: int
    top: float
    dots: list[tuple[float, str]]  # x and a tooltip
    mean: float | None
    interval: list[float]  # its two ends, or nothing


class DotChart(NamedTuple):
    """A chart that is ready to draw. Positions are in the SVG's units, from the plot's top left."""

    title: str
    height: float
    x_ticks: list[tuple[float, str]]  # position and label
    zero: float | None
    rows: list[PlacedRow]


def dot_chart(title: str, rows: Sequence[DotRow], *, mark_zero: bool = False) -> DotChart | None:
    """Lay out each row's values, their mean and its interval. Return None if there is no value."""
    shown = [x for row in rows for x in (*row.values.values(), *(row.interval or ()))]
    if not shown:
        return None
    if mark_zero:
        shown.append(0)
    ticks = _ticks_around(min(shown), max(shown))

    def svg_x(x: float) -> float:
        return round((x - ticks[0]) / (ticks[-1] - ticks[0]) * WIDTH, 1)

    placed = [
        PlacedRow(
            label=shortened(row.label, _MAX_LABEL_LENGTH),
            colour=row.colour,
            top=index * _ROW_HEIGHT,
            dots=[(svg_x(x), f"{name}: {x:.1f}") for name, x in row.values.items()],
            mean=svg_x(fmean(row.values.values())) if row.values else None,
            interval=[svg_x(x) for x in row.interval or ()],
        )
        for index, row in enumerate(rows)
    ]
    return DotChart(
        title=title,
        height=len(rows) * _ROW_HEIGHT,
        x_ticks=[(svg_x(x), f"{x:g}") for x in ticks],
        zero=svg_x(0) if mark_zero else None,
        rows=placed,
    )


def _ticks_around(low: float, high: float) -> list[float]:
    """Return evenly spaced round numbers, from `low` or below to `high` or above."""
    high = max(high, low + _MIN_SPAN)
    step = round_step(high - low)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
