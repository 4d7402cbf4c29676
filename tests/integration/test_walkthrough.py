"""Runs the commands and the code of docs/walkthrough.md as they stand, with a tiny recipe."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support.helpers import ROOT, TINY, read

from detbench import Predictor
from detbench.data.shapes import draw_shapes
from detbench.errors import DetbenchError
from detbench.inference.export.onnx_check import check_against_torch

# A file in the working directory comes before the shipped recipe. It has every kind of norm.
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


def test_from_an_export_to_onnx(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_shapes(Path("data/annotations.json"), 12, seed=0, size=(64, 96))
    Path("data/annotations").rename("data/images")
    shutil.copytree("data/images", "photos")
    shutil.copy("photos/0001.jpg", "photos/street.jpg")
    Path("finetune").mkdir()
    Path("finetune/mask_rcnn_R_18_FPN_small.yaml").write_text(RECIPE)

    page, ran = (ROOT / "docs/walkthrough.md").read_text(), []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
        for line in code.replace("\\\n", "").splitlines():
            if line.startswith("detbench "):
                ran.append(line.split()[1])
                cli(*shlex.split(line, comments=True)[1:])
    assert ran == ["check", "train", "predict", "export", "export"]
    assert all(Path("runs/mine", x).is_file() for x in ("report.html", "model_best.pth"))
    assert isinstance(read("runs/predictions/predictions.json"), list)

    # Exporting takes most of a minute, so this one file serves all of its checks.
    graph, predictor = onnx.load("model.onnx"), Predictor("runs/mine", threshold=0.05)
    assert str(ROOT).encode() not in graph.SerializeToString()
    session = onnxruntime.InferenceSession("model.onnx")
    assert [(x.name, x.type) for x in session.get_inputs()] == [("image", "tensor(uint8)")]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == predictor.classes
    picture, compared = Image.open("photos/0002.jpg"), 0
    for size in ((96, 64), (64, 64), (64, 99), (192, 128), (48, 32)):
        image = np.asarray(picture.resize(size))
        boxes, scores, labels, masks = session.run(
            ["boxes", "scores", "labels", "masks"], {"image": image}
        )
        (expected,) = predictor(image)
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.1)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
        assert np.array_equal(labels, expected.labels)
        assert (masks != expected.masks).sum() <= 1e-3 * expected.masks.sum()
        compared += expected.masks.any((1, 2)).sum()
    assert compared > 20
    for size in ((1, 1), (3, 900), (777, 5)):
        *_, masks = session.run(None, {"image": np.zeros((*size, 3), np.uint8)})
        assert masks.shape[1:] == size

    with torch.no_grad():
        predictor._pipeline.model.roi_heads.box.predictor.bbox_pred.bias += 0.5
    with pytest.raises(DetbenchError, match="on a wide image"):
        check_against_torch(graph.SerializeToString(), predictor._pipeline)
