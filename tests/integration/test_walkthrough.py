"""Runs the commands and the code of docs/walkthrough.md as they stand, with a tiny recipe."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from support.helpers import ROOT, TINY, read

from detbench import Predictor
from detbench.data.shapes import draw_shapes

# A file in the working directory comes before the shipped recipe.
RECIPE = f"""
_BASE_: {TINY}
MODEL:
  BACKBONE.FREEZE_CONV_BODY_AT: 0
  RESNETS.NORM_FUNC: SyncBN
  FPN.NORM_FUNC: FrozenBN
  ROI_BOX_HEAD.NORM_FUNC: BN
  ROI_MASK_HEAD.NORM_FUNC: GN
INPUT.MAX_SIZE_TEST: 100
DATASETS.VAL_FRACTION: 0.2
SOLVER: {{MAX_ITER: 40, BASE_LR: 0.01, LOG_PERIOD: 10}}
"""
THRESHOLD = 0.05  # So short a run gives no confident detections.


@pytest.mark.slow
def test_from_an_export_to_onnx(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_shapes(Path("data/annotations.json"), 12, seed=0, size=(64, 96))
    Path("data/annotations").rename("data/images")
    shutil.copytree("data/images", "photos")
    shutil.copy("photos/0001.jpg", "photos/street.jpg")
    Path("finetune").mkdir()
    Path("finetune/lean_dinov2_S.yaml").write_text(RECIPE)

    page = (ROOT / "docs/walkthrough.md").read_text()
    commands = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
        for line in code.replace("\\\n", "").splitlines():
            if line.startswith("detbench "):
                arguments = shlex.split(line, comments=True)[1:]
                if arguments[0] == "predict":
                    arguments += ["--threshold", THRESHOLD]
                cli(*arguments)
                commands.append(arguments[0])

    assert commands == ["check", "train", "predict", "export", "export"]
    for file in ("runs/mine/report.html", "model.onnx", "model.safetensors"):
        assert Path(file).is_file()
    photos = sorted(path.name for path in Path("photos").iterdir())
    assert sorted(path.name for path in Path("runs/predictions").glob("*.jpg")) == photos
    assert_rows_are_the_models(read("runs/predictions/predictions.json"))


def assert_rows_are_the_models(rows):
    predictions = Predictor("runs/mine/model_best.pth", threshold=THRESHOLD)("photos")
    assert len(rows) == sum(map(len, predictions)) > 0
    for expected in predictions:
        own = [row for row in rows if row["file"] == expected.file]
        assert [row["category_name"] for row in own] == expected.names
        for row, score, box, mask in zip(
            own, expected.scores, expected.boxes, expected.masks, strict=True
        ):
            x, y, width, height = row["bbox"]
            assert row["score"] == pytest.approx(score, abs=1e-4)
            assert [x, y, x + width, y + height] == pytest.approx(box, abs=0.01)
            assert np.array_equal(coco_mask.decode(row["segmentation"]), mask)
