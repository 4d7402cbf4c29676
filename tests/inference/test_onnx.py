"""An exported ONNX model, against the Predictor."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support.helpers import ROOT, TINY, words

from detbench import Predictor
from detbench.cli import main
from detbench.errors import DetbenchError
from detbench.inference.export.onnx_check import check_against_torch

pytestmark = pytest.mark.slow

SETTINGS = {
    "MODEL.RESNETS.NORM_FUNC": "SyncBN",
    "MODEL.FPN.NORM_FUNC": "FrozenBN",
    "MODEL.ROI_BOX_HEAD.NORM_FUNC": "BN",
    "MODEL.ROI_MASK_HEAD.NORM_FUNC": "GN",
    "INPUT.MAX_SIZE_TEST": 100,
    "SOLVER.MAX_ITER": 40,
    "SOLVER.BASE_LR": 0.01,
}


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    """Train a model with every kind of norm, and export it into its folder as model.onnx."""
    folder = tmp_path_factory.mktemp("onnx")
    settings = SETTINGS | {"DATASETS.TRAIN": shapes, "OUTPUT_DIR": folder}
    assert main(["train", "--config", str(TINY), "--skip-test", *words(settings)]) == 0
    assert main(["export", str(folder), "--output", str(folder / "model.onnx")]) == 0
    return folder


@pytest.fixture(scope="module")
def session(run):
    return onnxruntime.InferenceSession(run / "model.onnx")


def test_the_file_names_its_input_and_classes_but_no_local_path(run, session):
    assert [(x.name, x.type) for x in session.get_inputs()] == [("image", "tensor(uint8)")]
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == ["disc", "square", "triangle"]
    assert str(ROOT).encode() not in (run / "model.onnx").read_bytes()


def test_it_detects_what_the_predictor_does_at_any_size(run, session, shapes):
    predictor = Predictor(run, threshold=0.05)
    picture = Image.open(shapes.with_suffix("") / "0002.jpg")
    masks_compared = 0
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
        masks_compared += expected.masks.any((1, 2)).sum()
    assert masks_compared > 20


def test_it_takes_tiny_and_very_thin_images(session):
    for size in ((1, 1), (3, 900), (777, 5)):
        (masks,) = session.run(["masks"], {"image": np.zeros((*size, 3), np.uint8)})
        assert masks.shape[1:] == size


def test_the_exports_own_check_finds_a_model_that_differs(run):
    pipeline = Predictor(run, threshold=0.05)._pipeline
    with torch.no_grad():
        pipeline.model.roi_heads.box.predictor.bbox_pred.bias += 0.5
    with pytest.raises(DetbenchError, match="on a wide image"):
        check_against_torch((run / "model.onnx").read_bytes(), pipeline)
