"""Against results recorded from maskrcnn-benchmark, through the command line."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from support.helpers import ROOT, logged, read, saved, shared, words
from support.reference_weights import make_state_dict

import detbench
from detbench.modeling.build import build_anchors

CASES = sorted((ROOT / "tests/reference/cases").iterdir())


@pytest.fixture(scope="module", params=CASES, ids=lambda path: path.name)
def case(request, tmp_path_factory):
    """Return a case's folder, and its weights as the original would have saved them."""
    state = make_state_dict(
        read(request.param / "keys.json"), read(request.param / "case.json")["seed"]
    )
    file = tmp_path_factory.mktemp("legacy") / "model_final.pth"
    torch.save(
        {"model": {f"module.{name}": x for name, x in state.items()}, "iteration": 90000}, file
    )
    yield request.param, file
    file.unlink()


def test_detections(case, cli, folder):
    path, weights = case
    settings = {"DATASETS.TEST": path / "annotations.json", "OUTPUT_DIR": folder}
    cli("test", "--config", path / "config.yaml", "--ckpt", weights, *words(settings))

    results = folder / "inference" / "annotations"
    (expected_boxes,) = (
        x for name in ("bbox", "proposals") for x in path.glob(f"expected_{name}.json")
    )
    ours, theirs = read(results / "bbox.json"), read(expected_boxes)
    assert len(ours) == len(theirs)
    pairs = {}
    for i, expected in enumerate(theirs):
        alike = [
            j
            for j, x in enumerate(ours)
            if all(x[k] == expected.get(k, x[k]) for k in ("image_id", "category_id"))
        ]
        pairs[i] = min(
            alike, key=lambda j: np.abs(np.subtract(ours[j]["bbox"], expected["bbox"])).max()
        )
        assert ours[pairs[i]]["bbox"] == pytest.approx(expected["bbox"], abs=0.1)
        assert ours[pairs[i]]["score"] == pytest.approx(expected["score"], abs=1e-3)
    assert len(set(pairs.values())) == len(ours)

    if (path / "expected_segm.json").exists():
        ours, exceptions = read(results / "segm.json"), []
        for i, expected in enumerate(read(path / "expected_segm.json")):
            a, b = (coco_mask.decode(x["segmentation"]) for x in (ours[pairs[i]], expected))
            if (a != b).sum() > 4 and (a & b).sum() < 0.98 * (a | b).sum():
                exceptions.append(expected["image_id"])
        assert all(exceptions.count(image) <= 3 for image in exceptions)
    if (path / "expected_keypoints.json").exists():
        ours, wanted = read(results / "keypoints.json"), read(path / "expected_keypoints.json")
        gaps = [
            np.subtract(ours[pairs[i]]["keypoints"], x["keypoints"]) for i, x in enumerate(wanted)
        ]
        assert (np.abs(gaps).reshape(-1, 3).max(1) > 0.1).sum() <= 2
    for task, figures in read(path / "expected_metrics.json").items():
        found = read(results / "metrics.json")[task]
        assert {name: found[name] for name in figures} == pytest.approx(figures, abs=0.01)


@pytest.mark.slow
def test_one_training_step(case, cli, folder):
    path, weights = case
    if path.name.endswith("_tta"):
        pytest.skip("only its inference was recorded")
    expected = read(path / "expected_train.json")
    settings = {
        "DATASETS.TRAIN": path / "annotations.json",
        "MODEL.WEIGHT": weights,
        "DTYPE": "float32",  # as recorded
        "MODEL.RPN.FPN_POST_NMS_PER_BATCH": True,
        "OUTPUT_DIR": folder,
    }
    cli(
        "train",
        "--config",
        path / "config.yaml",
        "--skip-test",
        *expected["overrides"],
        *words(settings),
    )

    # Mask targets come from bitmaps, which may move that loss and what it reaches by 2%.
    (line,), masks = logged(folder), "loss_mask" in expected["losses"]
    for name, value in expected["losses"].items():
        assert line[name] == pytest.approx(value, rel=2e-2 if name == "loss_mask" else 3e-4), name
    assert line["grad_norm"] == pytest.approx(
        expected["total_grad_norm"], rel=2e-2 if masks else 1e-2
    )

    before, after = torch.load(weights)["model"], saved(folder)
    (folder / "model_final.pth").unlink()
    assert len(after["optimizer"]["momentum"]) == expected["trainable_tensors"]
    for name, value in expected["grad_norms"].items():
        # After one step, momentum is the gradient plus the weight decay.
        decay = 0 if "bias" in name else 1e-4 * before[f"module.{name}"]
        gradient = after["optimizer"]["momentum"][name] - decay
        reached = masks and name.startswith(("backbone", "roi_heads.mask"))
        assert gradient.norm().item() == pytest.approx(value, rel=2e-2 if reached else 1e-2), name
        update = after["model"][name] - before[f"module.{name}"]
        assert update.norm().item() == pytest.approx(expected["update_norms"][name], rel=2e-2), name


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.name)
def test_tensors_have_the_original_names_shapes_and_order(path):
    with torch.device("meta"):
        state = detbench.build_model(detbench.load_config(path / "config.yaml")).state_dict()
    assert [(name, list(x.shape)) for name, x in state.items()] == list(
        read(path / "keys.json").items()
    )


@pytest.mark.parametrize(
    ("kind", "case"),
    [("fpn", "mask_r50_fpn"), ("c4", "faster_r50_c4"), ("retinanet", "retinanet_r50_fpn")],
)
def test_cell_anchors(kind, case):
    anchors = build_anchors(detbench.load_config(CASES[0].parent / case / "config.yaml"))
    theirs = [level["xyxy"] for level in read(shared("reference", "cell_anchors.json"))[kind]]
    np.testing.assert_allclose(list(anchors.cell_anchors.buffers()), theirs, atol=1e-4)
