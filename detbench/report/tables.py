"""Plain-text tables, which read the same on a terminal, in a pipe and in log.txt."""

import math
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from detbench.terminal import one_line

_MAX_BAR_LENGTH = 20  # in characters


def table(rows: Sequence[Sequence[str]], *, left: int = 1) -> str:
    """Format rows of text. The first `left` columns are aligned left, and the others right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for column, text in enumerate(row):
            padding = " " * (widths[column] - cell_len(text))
            cells.append(text + padding if column < left else padding + text)
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines)


def ap_table(metrics: dict[str, dict[str, Any]]) -> str:
    """Show the figures of each task, and then AP for each class, in percent."""
    tables = _summary_tables(metrics)
    class_aps_by_task = {
        task: figures["per_class"] for task, figures in metrics.items() if "per_class" in figures
    }
    if class_aps_by_task:
        tables.append(_per_class_table(class_aps_by_task))
    return "\n\n".join(tables)


def _summary_tables(metrics: dict[str, dict[str, Any]]) -> list[str]:
    """Give each task a row. Tasks that have the same figures share a table."""
    rows_by_header: dict[tuple[str, ...], list[list[str]]] = {}
    for task, figures in metrics.items():
        names = [name for name in figures if name != "per_class"]
        header = ("", *names)
        values = [percent(figures[name]) for name in names]
        rows_by_header.setdefault(header, []).append([task, *values])
    return [table([header, *rows]) for header, rows in rows_by_header.items()]


def _per_class_table(class_aps_by_task: dict[str, dict[str, float]]) -> str:
    rows = [["class", *(f"{task} AP" for task in class_aps_by_task)]]
    columns = list(class_aps_by_task.values())
    for name in columns[0]:
        values = [percent(column[name]) for column in columns]
        rows.append([one_line(name), *values])
    return table(rows)


def data_summary(summary: dict[str, Any]) -> str:
    """Show what `detbench check` found in one data set."""
    lines = [
        summary["data_set"],
        f"  {summary['images']} images, {summary['images_without_objects']} of them without "
        f"objects, and up to {summary['most_objects']} in one",
        f"  {summary['annotations']} annotations: {summary['usable_boxes']} usable boxes, "
        f"{summary['usable_masks']} usable masks, {summary['iscrowd']} crowds",
        "",
        _class_histogram(summary["classes"]),
        "",
    ]
    if "object_sizes" in summary:
        lines += _size_lines(summary)
    if "pictures" in summary:
        lines.append(f"  Samples as the model sees them are in {summary['pictures']}")
    problems = summary["problems"]
    lines.append(f"  Problems: {len(problems) or 'none'}")
    lines += [f"  - {one_line(problem)}" for problem in problems]
    return "\n".join(lines)


def total_summary(total: dict[str, Any]) -> str:
    return (
        f"All splits: {total['images']} images, {total['annotations']} annotations, "
        f"{len(total['classes'])} classes"
    )


def _class_histogram(counts_by_class: dict[str, dict[str, int]]) -> str:
    max_objects = max(counts["objects"] for counts in counts_by_class.values()) or 1
    rows = [["class", "", "objects", "images"]]
    for name, counts in counts_by_class.items():
        bar = "#" * math.ceil(_MAX_BAR_LENGTH * counts["objects"] / max_objects)
        rows.append([one_line(name), bar, str(counts["objects"]), str(counts["images"])])
    return table(rows, left=2)


def _size_lines(summary: dict[str, Any]) -> list[str]:
    """Compare the objects' sizes with the anchors', if the model has any."""
    p5, p25, _, p75, p95 = summary["object_sizes"]  # percentiles
    lines = [
        f"  After resizing, 90% of the objects are {p5:.0f} to {p95:.0f} px, and half are "
        f"{p25:.0f} to {p75:.0f} px.",
        f"  {summary['too_small']:.0%} of them are too small to be found reliably.",
    ]
    if anchors := summary["anchor_sizes"]:
        fitted_share = 1 - summary["without_anchor"]
        lines.append(
            f"  The anchors are {anchors[0]} to {anchors[-1]} px, and fit {fitted_share:.0%} of "
            "the objects."
        )
    return lines


def legacy_summary(metrics: dict[str, dict[str, Any]]) -> str:
    """Write the three lines for each task that scripts look for in maskrcnn-benchmark's log."""
    lines = []
    for task, figures in metrics.items():
        # It logs AP and the recall of proposals, such as AR@100, but not COCO's AR.
        names = [name for name in figures if name.startswith("AP") or "@" in name]
        lines.append(f"Task: {task}")
        lines.append(", ".join(names))
        lines.append(", ".join(f"{figures[name]:.4f}" for name in names))
    return "\n".join(lines)


def percent(value: float) -> str:
    """Format a share in percent. A negative one is COCO's mark for no ground truth."""
    return "n/a" if value < 0 else f"{100 * value:.1f}"
