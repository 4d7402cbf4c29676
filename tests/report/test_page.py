"""The report's page, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright
from support.helpers import read, write

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def test_the_page_shows_the_run_and_names_stay_text(train, shapes, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium")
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

    with sync_playwright() as playwright:
        page, events = (
            playwright.chromium.launch(executable_path=browser, args=QUIET).new_page(),
            [],
        )
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(alone.as_uri())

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
