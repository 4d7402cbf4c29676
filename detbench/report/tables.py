"""Plain-text tables, which read the same on a terminal, in a pipe and in log.txt."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len


def table(rows: Sequence[Sequence[str]], *, left: int = 1) -> str:
    """Align the first `left` columns to the left, and the others to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)]
        cells = [text + gaps[i] if i < left else gaps[i] + text for i, text in enumerate(row)]
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines)


def ap_table(metrics: dict[str, dict[str, Any]]) -> str:
    """Show the figures of each task, and then AP for each class, in percent."""
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for task, figures in metrics.items():
        names = tuple(name for name in figures if name != "per_class")
        row = [task, *(percent(figures[name]) for name in names)]
        groups.setdefault(names, [["", *names]]).append(row)
    tables = list(groups.values())
    classes = {task: x["per_class"] for task, x in metrics.items() if "per_class" in x}
    if classes:
        first = next(iter(classes.values()))
        rows = [[_printable(k), *(percent(x[k]) for x in classes.values())] for k in first]
        tables.append([["class", *(f"{task} AP" for task in classes)], *rows])
    return "\n\n".join(map(table, tables))


def data_summary(found: dict[str, Any]) -> str:
    """Show what `detbench check` found in one data set."""
    most = max(x["objects"] for x in found["classes"].values()) or 1
    rows = [
        [_printable(name), "#" * -(-20 * x["objects"] // most), str(x["objects"]), str(x["images"])]
        for name, x in found["classes"].items()
    ]
    lines = [
        found["data_set"],
        "  {images} images, {images_without_objects} of them without objects, and up to "
        "{most_objects} in one\n  {annotations} annotations: {usable_boxes} usable boxes, "
        "{usable_masks} usable masks, {iscrowd} crowds\n".format_map(found),
        table([["class", "", "objects", "images"], *rows], left=2) + "\n",
    ]
    if "object_sizes" in found:
        sizes, anchors = found["object_sizes"], found["anchor_sizes"]
        lines += [
            f"  After resizing, 90% of the objects are {sizes[0]:.0f} to {sizes[4]:.0f} px, and "
            "half "
            f"are {sizes[1]:.0f} to {sizes[3]:.0f} px.",
            f"  The anchors are {anchors[0]} to {anchors[-1]} px, and fit "
            f"{1 - found['without_anchor']:.0%} of the objects.",
        ]
    if "pictures" in found:
        lines.append(f"  Samples as the model sees them are in {found['pictures']}")
    lines.append(f"  Problems: {len(found['problems']) or 'none'}")
    return "\n".join(lines + [f"  - {_printable(problem)}" for problem in found["problems"]])


def legacy_summary(metrics: dict[str, dict[str, Any]]) -> str:
    """Write the three lines for each task that scripts look for in maskrcnn-benchmark's log."""
    lines = []
    for task, figures in metrics.items():
        names = [name for name in figures if name.startswith("AP") or "@" in name]
        lines += [f"Task: {task}", ", ".join(names), ", ".join(f"{figures[x]:.4f}" for x in names)]
    return "\n".join(lines)


def percent(value: float) -> str:
    return "n/a" if value < 0 else f"{100 * value:.1f}"


def _printable(name: str) -> str:
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in name)
