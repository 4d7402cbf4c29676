"""Lays out line charts, which the report's template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Points = Sequence[tuple[float, float | None]]
WIDTH, HEIGHT, _MOST_POINTS = 360, 170, 400


class Chart(NamedTuple):
    """Places are in the SVG's units, from the top left of the plot."""

    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float, str]]]  # x, y and a tooltip


def chart(title: str, x_title: str, series: Mapping[str, Points], top: float = 0) -> Chart | None:
    """Both axes start at 0. Unless `top` is given, y ends a little above all but the outliers."""
    known = {k: [(x, y) for x, y in xy if y is not None and y >= 0] for k, xy in series.items()}
    lines = {name: _thinned(points) for name, points in known.items()}
    points = [point for line in lines.values() for point in line]
    if not points:
        return None
    values = sorted(y for _, y in points)
    top = top or min(values[-1], 4 * values[len(values) * 9 // 10])
    right = max(x for x, _ in points) or 1
    xs, ys = [x for x in _ticks(right) if x <= right * 1.001], _ticks(top or 1)

    def place(x: float, y: float) -> tuple[float, float, str]:
        down = max(1 - y / ys[-1], 0) * HEIGHT
        return round(x / right * WIDTH, 1), round(down, 1), f"{y:.4g} at {x:g}"

    return Chart(
        title,
        x_title,
        [(place(x, 0)[0], f"{x:g}") for x in xs],
        [(place(0, y)[1], f"{y:g}") for y in ys],
        {name: [place(*point) for point in line] for name, line in lines.items() if line},
    )


def _ticks(end: float) -> list[float]:
    unit = 10 ** math.floor(math.log10(end / 5))
    step = next(unit * x for x in (1, 2, 5, 10) if unit * x * 5.001 >= end)
    return [step * i for i in range(math.ceil(end / step - 1e-6) + 1)]


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Average neighbours, so that a long run makes no larger page than a short one."""
    size = -(-len(points) // _MOST_POINTS) or 1
    groups = (points[i : i + size] for i in range(0, len(points), size))
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]
