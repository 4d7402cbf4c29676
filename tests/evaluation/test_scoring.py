"""COCO scores, against published figures and pycocotools."""

import json

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.helpers import read, shared, write

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
CASES = [
    f"{name}_{kind}"
    for name in ("val2014_100", "tumor_valid", "tumor_test")
    for kind in ("bbox", "segm")
]


@pytest.mark.parametrize("name", [*CASES, "voc2007_test_bbox", "val2017_keypoints"])
def test_published_figures(name, cli):
    folder = shared("data", "coco_eval")
    (case,) = [x for x in read(folder / "expected.json")["cases"] if x["name"] == name]
    printed = cli(
        "evaluate",
        folder / case["gt"],
        folder / case["results"],
        "--iou-type",
        case["iou_type"],
        "--json",
    )
    figures = json.loads(printed.out)[case["iou_type"]]
    poses = [kind + x for kind in ("AP", "AR") for x in ("", "50", "75", "m", "l")]
    assert [figures[x] for x in (poses if "keypoints" in name else NAMES)] == pytest.approx(
        case.get("stats_mask_area", case["stats"]), abs=1e-9
    )


def test_a_runs_figures_are_what_pycocotools_makes_of_its_results(train, folder, shapes):
    train(
        {"SOLVER.MAX_ITER": 80, "SOLVER.BASE_LR": 0.02, "MODEL.RESNETS.NORM_FUNC": "BN"}, test=True
    )
    results, truth = folder / "inference" / "shapes", COCO(shapes)
    for task, figures in read(results / "metrics.json").items():
        theirs = COCOeval(truth, truth.loadRes(str(results / f"{task}.json")), task)
        theirs.evaluate()
        theirs.accumulate()
        theirs.summarize()
        assert figures["AP50"] > 0.05
        assert [figures[x] for x in NAMES] == pytest.approx(theirs.stats, abs=1e-9)
        per_class = theirs.eval["precision"][:, :, :, 0, -1].mean((0, 1))
        assert figures["per_class"] == pytest.approx(
            dict(zip(["disc", "square", "triangle"], per_class, strict=True))
        )


@pytest.fixture
def perfect(shapes):
    return [
        {"score": 1, **{k: x[k] for k in ("image_id", "category_id", "bbox", "segmentation")}}
        for x in read(shapes)["annotations"]
    ]


def test_the_table_has_both_tasks_and_each_class(cli, shapes, perfect, tmp_path):
    rows = [
        line.split()
        for line in cli("evaluate", shapes, write(tmp_path / "r.json", perfect)).out.splitlines()
    ]
    assert rows[1][:2] == ["bbox", "100.0"]
    assert rows[2][:2] == ["segm", "100.0"]
    assert rows[1][6] == "n/a"  # There is no large object.
    assert ["triangle", "100.0", "100.0"] in rows


def test_no_detections_score_zero_with_a_hint(cli, shapes, tmp_path):
    printed = cli(
        "evaluate", shapes, write(tmp_path / "r.json", []), "--json", "--iou-type", "segm"
    )
    assert json.loads(printed.out)["segm"]["AP"] == 0
    assert "no detections" in printed.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 999}, "image_id 999"),
        ({"category_id": 0}, "category_id 0"),
        ({"score": None}, "no score"),
        ({"bbox": [1, 2]}, "no bbox"),
        ({"segmentation": {"size": [2, 2], "counts": [4]}}, "is 2x2, but its image 96x64"),
        ({"segmentation": {"size": [64, 96], "counts": "!"}}, "segmentation of result 3"),
    ],
)
def test_wrong_results_are_refused(change, message, cli, shapes, perfect, tmp_path):
    perfect[3] |= change
    assert message in cli("evaluate", shapes, write(tmp_path / "r.json", perfect), status=2).err


def test_swapped_arguments_are_explained(cli, shapes, perfect, tmp_path):
    assert (
        "usually a results file"
        in cli("evaluate", write(tmp_path / "r.json", perfect), shapes, status=2).err
    )
