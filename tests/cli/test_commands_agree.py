"""All commands take checkpoints and overrides alike."""

import json
import re
import shutil
import sys

import pytest
from support.helpers import TINY, read, words, write

from detbench import Predictor
from detbench.cli import main


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    settings = {"DATASETS.TRAIN": shapes, "DATASETS.TEST": shapes, "OUTPUT_DIR": folder}
    assert main(["train", "--config", str(TINY), *words(settings)]) == 0
    return folder


@pytest.fixture
def run(finished, folder):
    """A run that has been moved since it ended."""
    return shutil.copytree(finished, folder)


@pytest.mark.parametrize("flag", [[], ["--ckpt"]])
@pytest.mark.parametrize("name", ["", "model_final.pth"])
def test_a_checkpoint_alone_is_tested_in_its_own_folder(flag, name, run, cli):
    results = run / "inference/shapes"
    trained = read(results / "bbox.json")
    shutil.rmtree(results)
    cli("test", *flag, run / name)
    assert read(results / "bbox.json") == trained


def test_testing_needs_a_checkpoint_or_a_config(cli, tmp_path):
    assert "--config" in cli("test", status=2).err
    assert "does not exist" in cli("test", tmp_path / "gone.pth", status=2).err


def test_a_test_on_other_data_of_the_same_name_leaves_the_validation_scores(
    run, shapes, cli, tmp_path
):
    def sections():
        page = (run / "report.html").read_text()
        return re.findall(r'(?s)<section class="result">.*?</section>', page)

    (validation,) = sections()
    data = read(shapes)
    data["annotations"] = [x for x in data["annotations"] if x["category_id"] == 1]
    other = f"{write(tmp_path / shapes.name, data)}::{shapes.with_suffix('')}"
    for _ in range(2):
        cli("test", run, "DATASETS.TEST", other)
        kept, tested = sections()
        assert kept == validation and "of model_best.pth" in tested


@pytest.mark.parametrize("form", ["{} {}", "{}={}", "--set {} {}"])
def test_predict_and_export_take_overrides(form, run, shapes, cli, tmp_path):
    override = form.format("MODEL.ROI_HEADS.DETECTIONS_PER_IMG", 2).split()
    image = shapes.with_suffix("") / "0001.jpg"
    cli("predict", run, image, "--output", tmp_path / "out", "--threshold", 0, *override)
    assert len(read(tmp_path / "out/predictions.json")) == 2
    cli("export", run, "--output", tmp_path / "a.safetensors", *override)
    assert len(Predictor(tmp_path / "a.safetensors", threshold=0)(image)[0]) == 2


def test_a_file_in_capitals_is_no_key(run, shapes, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("A.JPG", "B.JPG"):
        shutil.copy(shapes.with_suffix("") / "0001.jpg", name)
    assert "in 2 images" in cli("predict", run, "A.JPG", "B.JPG", "--output", "out").out
    assert "C.JPG does not exist" in cli("predict", run, "C.JPG", "--output", "out", status=2).err


def test_evaluate_takes_overrides(shapes, cli, tmp_path):
    data = read(shapes)
    results = write(tmp_path / "results.json", [x | {"score": 1} for x in data["annotations"]])
    for annotation in data["annotations"]:
        annotation["iscrowd"] = 1
    command = [
        "evaluate",
        write(tmp_path / "a.json", data),
        results,
        "--json",
        "--iou-type",
        "bbox",
    ]
    assert json.loads(cli(*command).out)["bbox"]["AP"] == -1
    printed = cli(*command, "DATASETS.CROWDS_AS_OBJECTS", True, "SEED", 1)
    assert json.loads(printed.out)["bbox"]["AP"] == pytest.approx(1)
    assert "SEED has no effect" in printed.err


def test_labels_without_a_name_are_never_given(train, shapes, folder):
    settings = {"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 15, "MODEL.ROI_HEADS.SCORE_THRESH": 0}
    train(settings | {"SOLVER.MAX_ITER": 1}, test=True)
    (found,) = Predictor(folder, threshold=0)(shapes.with_suffix("") / "0001.jpg")
    assert len(found) == 10 and found.labels.max() <= 3
    scored = [x for x in read(folder / "inference/shapes/bbox.json") if x["image_id"] == 1]
    assert [x["category_id"] for x in scored] == found.labels.tolist()


def test_nproc_is_refused_on_windows(cli, arguments, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert "WSL" in cli("train", "--nproc", 2, *arguments(), status=2).err
