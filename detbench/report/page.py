"""Writes `report.html` from the files in a run's folder. It has no script, and loads nothing."""

import base64
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from detbench.console import log
from detbench.files import read_json, read_json_lines, read_text, write_text
from detbench.report import charts
from detbench.report.charts import Chart, Points, chart
from detbench.report.tables import percent

_MOST_CONFUSED = 30  # classes in the matrix


def write_report(folder: Path, tested: list[str], model: str) -> None:
    """Show the curves so far, and what `model` has just scored on the data sets named `tested`."""
    file = folder / "report.html"
    if file.exists() and b"detbench</title>" not in file.read_bytes():
        log.warning(f"{file} is not detbench's, so no report is written. Rename it.")
        return
    # After a resume an iteration can come twice, and the later line counts.
    steps = {x["iteration"]: x for x in read_json_lines(folder / "metrics.jsonl")}
    lines = read_json_lines(folder / "validation.jsonl")
    tests = {(x["iteration"], x["data_set"]): x for x in lines}
    config = folder / "config.yml"
    page = _template().render(
        name=folder.resolve().name,
        steps=max(steps, default=0),
        model=model,
        curves=_curves([steps[x] for x in sorted(steps)], [tests[x] for x in sorted(tests)]),
        results=[
            _results(folder / "inference" / name)
            for name in tested
            if (folder / "inference" / name / "analysis.json").is_file()
        ],
        samples=[_inline(x) for x in sorted(folder.glob("samples/sample_*.jpg"))],
        config=read_text(config, "config") if config.is_file() else "",
    )
    write_text(file, page)


def _curves(steps: list[dict[str, Any]], tests: list[dict[str, Any]]) -> list[Chart]:
    def series(rows: list[dict[str, Any]], name: str, scale: float = 1) -> Points:
        return [(x["iteration"], x[name] * scale) for x in rows if x.get(name) is not None]

    by_set = {x["data_set"]: [y for y in tests if y["data_set"] == x["data_set"]] for x in tests}
    terms = [name for name in (steps[-1] if steps else ()) if name.startswith("loss_")]
    scores = {
        f"{name} " * (len(by_set) > 1) + key.replace("_", " "): series(rows, key, 100)
        for name, rows in by_set.items()
        for key in rows[-1]
        if key.endswith(("_AP", "_AP50", "_AR@100", "_AR@1000"))
    }
    plots = {
        "Loss": {"training": series(steps, "loss")}
        | {k: series(x, "loss") for k, x in by_set.items()},
        "AP": scores,
        "Loss terms": {name.removeprefix("loss_"): series(steps, name) for name in terms},
        "Learning rate": {"lr": series(steps, "lr")},
        "Gradient norm, before clipping": {"grad_norm": series(steps, "grad_norm")},
    }
    return list(filter(None, (chart(title, "step", lines) for title, lines in plots.items())))


def _results(folder: Path) -> dict[str, Any]:
    metrics, analysis = (read_json(folder / f"{x}.json", "file") for x in ("metrics", "analysis"))
    recalls = [step / 100 for step in range(101)]
    pr = {
        f"{task}, {iou}": list(zip(recalls, curves[iou], strict=True))
        for task, curves in analysis["pr_curves"].items()
        for iou in ("IoU 0.5", "IoU 0.75")
    }
    by_threshold = {
        name: [(x["threshold"], x[name.lower()]) for x in analysis["by_threshold"]]
        for name in ("F1", "precision", "recall")
    }
    errors, seen = Counter[int](), set[int]()
    for actual, found, count in analysis["confusion"]:
        errors.update(dict.fromkeys({actual, found} - {-1}, count * (actual != found)))
        seen |= {actual, found} - {-1}
    return analysis | {
        "name": folder.name,
        "metrics": metrics,
        "charts": [
            chart("Precision against recall", "recall", pr, top=1),
            chart("Boxes by score threshold", "threshold", by_threshold, top=1),
        ],
        "shown": [*sorted(index for index, _ in errors.most_common(_MOST_CONFUSED)), -1],
        "hidden": max(len(seen) - _MOST_CONFUSED, 0),
        "cells": {(actual, found): count for actual, found, count in analysis["confusion"]},
        "worst": [
            record | {"picture": _inline(folder / f"worst_{place}.jpg")}
            for place, record in enumerate(analysis["worst_images"], 1)
        ],
    }


def _inline(picture: Path) -> str:
    content = picture.read_bytes() if picture.is_file() else b""
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment.get_template("page.html", globals={"W": charts.WIDTH, "H": charts.HEIGHT})
