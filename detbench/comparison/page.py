"""Makes `compare.html`. It has no script, and loads nothing."""

from detbench.comparison import text
from detbench.comparison.summary import Comparison
from detbench.report.dots import DotChart, DotRow, dot_chart
from detbench.report.templates import template

PAGE = "compare.html"


def render_page(comparison: Comparison) -> str:
    score_charts = [_score_chart(comparison, task) for task in comparison.tasks]
    difference_charts = [_difference_chart(comparison, task) for task in comparison.tasks]
    return template(PAGE).render(
        name=text.title(comparison),
        notes=text.notes(comparison),
        means=text.mean_rows(comparison),
        score_charts=[chart for chart in score_charts if chart],
        difference_title=text.difference_title(comparison),
        differences=text.difference_rows(comparison),
        difference_charts=[chart for chart in difference_charts if chart],
        runs=text.run_rows(comparison),
    )


def _score_chart(comparison: Comparison, task: str) -> DotChart | None:
    rows = []
    for colour, variant in enumerate(comparison.variants):
        rows.append(DotRow(text.label(variant.value), colour, _in_points(variant.scores(task))))
    return dot_chart(text.score_name(task), rows)


def _difference_chart(comparison: Comparison, task: str) -> DotChart | None:
    rows = []
    for colour, variant in enumerate(comparison.variants[1:], 1):
        row = DotRow(text.label(variant.value), colour, {})
        if difference := comparison.difference(variant, task):
            row = row._replace(values=_in_points(difference.by_seed))
            if difference.interval:
                low, high = difference.interval
                row = row._replace(interval=(100 * low, 100 * high))
        rows.append(row)
    return dot_chart(f"Difference in {text.score_name(task)}", rows, mark_zero=True)


def _in_points(by_seed: dict[int, float]) -> dict[str, float]:
    return {f"seed {seed}": 100 * share for seed, share in by_seed.items()}
