"""The report's page, in a real browser."""

import shutil

from support.browser import opened
from support.helpers import read, write

from detbench.report.charts import line_chart
from detbench.report.templates import template

CLIPPED_LABELS = """[...document.querySelectorAll('.chart text')].filter(text => {
    const box = text.getBoundingClientRect(), chart = text.ownerSVGElement.getBoundingClientRect();
    return box.left < chart.left || box.right > chart.right
        || box.top < chart.top || box.bottom > chart.bottom;
}).map(text => text.textContent)"""


def test_no_axis_label_is_clipped(tmp_path):
    ends = [(180000, 0.00075), (2_500_000, 3.5e-7), (300, 1.25e8)]
    curves = [line_chart("Rate", "step", {"lr": [(0, 0), end]}) for end in ends]
    empty = dict.fromkeys(("summary", "samples", "config"))
    text = template("page.html").render(name="run", steps=1, curves=curves, results=[], **empty)
    (tmp_path / "page.html").write_text(text)
    with opened(tmp_path / "page.html") as (page, _):
        assert page.locator(".chart").count() == 3
        assert page.evaluate(CLIPPED_LABELS) == []


def test_the_page_shows_the_run_and_names_stay_text(train, shapes, tmp_path):
    data, folder = read(shapes), tmp_path / "<i>run"
    names = ["<script>document.title='x'</script>", '"><img src=x> & {{ 7 * 7 }}', "三角"]
    for category, name in zip(data["categories"], names, strict=True):
        category["name"] = name
    for image in data["images"]:
        source, image["file_name"] = (
            shapes.with_suffix("") / image["file_name"],
            f'"<b>{image["id"]}.jpg',
        )
        shutil.copy(source, tmp_path / image["file_name"])
    file = write(tmp_path / "<u>.json", data)
    train(
        {
            "DATASETS.TRAIN": file,
            "DATASETS.TEST": file,
            "OUTPUT_DIR": folder,
            "SOLVER.TEST_PERIOD": 2,
        },
        test=True,
    )
    train({"DATASETS.TRAIN": file, "OUTPUT_DIR": folder})  # Without testing, the scores stay.
    alone = shutil.copy(folder / "report.html", tmp_path / "elsewhere.html")

    with opened(alone) as (page, events):
        assert [x for x in events if not x.startswith("data:")] == [alone.as_uri()]
        assert page.title() == "<i>run · detbench"
        assert page.locator("script, u, figcaption b, h1 i").count() == 0
        assert page.locator(".classes tr > th:first-child").all_inner_texts() == ["class", *names]
        assert page.locator(".worst figcaption").first.inner_text().startswith('"<b>')
        assert page.locator("#curves figcaption").count() == 5
        (loss,) = page.locator("[aria-label=Loss] g").first.locator("polyline").all()
        assert len(loss.get_attribute("points").split()) == 4
        figures = read(folder / "inference/<u>/metrics.json")["bbox"]
        assert page.locator(".scores td").nth(8).inner_text() == f"{100 * figures['AR100']:.1f}"
        assert page.locator(".confusion tbody tr").count() == 4
        assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True] * 10
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
