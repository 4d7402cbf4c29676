"""Lays out line charts, which the report's template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

Points = Sequence[tuple[float, float | None]]

# The size of the plot, in the SVG's units.
WIDTH = 360
HEIGHT = 170

_MAX_POINTS = 400  # in one line
_MAX_TICK_INTERVALS = 5
_OUTLIER_FACTOR = 4  # Values above this multiple of the 90th percentile are cut off.
_ROUNDING_SLACK = 0.001  # keeps rounding errors from adding or dropping a tick


class Chart(NamedTuple):
    """A chart that is ready to draw. Positions are in the SVG's units, from the plot's top left."""

    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]  # position and label
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float, str]]]  # x, y and a tooltip


def line_chart(
    title: str, x_title: str, series: Mapping[str, Points], *, max_y: float | None = None
) -> Chart | None:
    """Lay out one line for each series, or return None if there is nothing to show.

    Both axes start at 0, and missing or negative values are skipped. Unless `max_y` is given, the
    y axis ends a little above all values but the outliers.
    """
    lines = {}
    for name, points in series.items():
        known = [(x, y) for x, y in points if y is not None and y >= 0]
        if known:
            lines[name] = _downsample(known)
    if not lines:
        return None

    all_points = list(chain.from_iterable(lines.values()))
    max_x = max(x for x, _ in all_points) or 1
    if max_y is None:
        max_y = _max_without_outliers([y for _, y in all_points]) or 1
    x_ticks = [x for x in _ticks(max_x) if x <= max_x * (1 + _ROUNDING_SLACK)]
    y_ticks = _ticks(max_y)

    def svg_x(x: float) -> float:
        return round(x / max_x * WIDTH, 1)

    def svg_y(y: float) -> float:
        return round(max(1 - y / y_ticks[-1], 0) * HEIGHT, 1)

    svg_lines = {}
    for name, line in lines.items():
        svg_lines[name] = [(svg_x(x), svg_y(y), f"{y:.4g} at {x:g}") for x, y in line]
    return Chart(
        title=title,
        x_title=x_title,
        x_ticks=[(svg_x(x), f"{x:g}") for x in x_ticks],
        y_ticks=[(svg_y(y), f"{y:g}") for y in y_ticks],
        lines=svg_lines,
    )


def _max_without_outliers(values: list[float]) -> float:
    ordered = sorted(values)
    percentile_90 = ordered[len(ordered) * 9 // 10]
    return min(ordered[-1], _OUTLIER_FACTOR * percentile_90)


def round_step(span: float) -> float:
    """Return a round distance between the ticks of an axis of this length."""
    power_of_ten = 10 ** math.floor(math.log10(span / _MAX_TICK_INTERVALS))
    round_steps = [power_of_ten * factor for factor in (1, 2, 5, 10)]
    return next(
        candidate
        for candidate in round_steps
        if candidate * (_MAX_TICK_INTERVALS + _ROUNDING_SLACK) >= span
    )


def _ticks(end: float) -> list[float]:
    """Return evenly spaced round numbers, from 0 to `end` or just beyond it."""
    step = round_step(end)
    intervals = math.ceil(end / step - 1e-6)
    return [step * index for index in range(intervals + 1)]


def _downsample(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Average neighbouring points, so that a long run makes no larger page than a short one."""
    group_size = math.ceil(len(points) / _MAX_POINTS)
    averaged = []
    for start in range(0, len(points), group_size):
        group = points[start : start + group_size]
        last_x, _ = group[-1]
        mean_y = sum(y for _, y in group) / len(group)
        averaged.append((last_x, mean_y))
    return averaged
