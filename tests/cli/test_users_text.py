"""No name ends a command, or reaches the terminal as a control sequence."""

import io
import os
import re
import shutil
import sys

import pytest
from support.helpers import TINY, read, saved, write

from detbench.cli import main

CLASSES = ["方块 \x1b[2J\x1b]0;title\x07", "a\rb\x00c\x9b\u202e[/bold]", "\ud800 %s {0} 🙂\nline"]
FILE = os.fsdecode(b"caf\xe9 \x1b[31m") + "方"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


class Console(io.TextIOWrapper):
    def __init__(self, encoding):
        super().__init__(io.BytesIO(), encoding, errors="strict", newline="")

    def text(self):
        return self.buffer.getvalue().decode(self.encoding)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a file name")
@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_every_command_survives_any_name(encoding, shapes, tmp_path, monkeypatch):
    home = tmp_path / FILE
    images = shutil.copytree(shapes.with_suffix(""), home / "images")
    data = read(shapes)
    for category, name in zip(data["categories"], CLASSES, strict=True):
        category["name"] = name
    data["images"][0]["file_name"] = (images / "0001.jpg").rename(images / f"{FILE}.jpg").name
    file = write(home / f"{FILE}.json", data)
    run = home / "run"
    console = Console(encoding)
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(sys, "stderr", console)

    def status_of(*words):
        return main([str(word) for word in words])

    settings = ["DATASETS.TRAIN", file, "DATASETS.TEST", file, "OUTPUT_DIR", run]
    assert status_of("check", file, "--config", TINY, "--output", home / "check") == 0
    for steps in (1, 2):
        assert status_of("train", "--config", TINY, *settings, "SOLVER.MAX_ITER", steps) == 0
    assert status_of("test", run) == 0
    assert status_of("evaluate", file, run / "inference" / FILE / "bbox.json") == 0
    assert status_of("export", run, "--output", home / "a.safetensors") == 0
    assert (
        status_of(
            "predict", home / "a.safetensors", images, "--output", home / "out", "--threshold", 0
        )
        == 0
    )
    assert status_of("predict", run, home / "gone.jpg", "--output", home / "out") == 2
    with pytest.raises(SystemExit):
        status_of("bench", "--steps", FILE)

    console.flush()
    assert r"\x1b[2J" in console.text()
    assert not CONTROL.search(console.text())
    assert not CONTROL.search((run / "log.txt").read_text())
    assert saved(run)["classes"] == CLASSES
    assert {row["category_name"] for row in read(home / "out/predictions.json")} <= set(CLASSES)
