"""Wrong input exits 2 before training, with cause and fix, and writes nothing."""

import shutil

import pytest
import torch
import torchvision
from support.helpers import read, write


@pytest.fixture
def refused(train, folder):
    """Return the error that stops a run, without any warnings that came before it."""

    def run(settings):
        printed = train(settings, status=2, test=True)
        assert not folder.exists()
        _, error = printed.err.split("detbench: error: ")
        return error

    return run


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"DATASETS.TRAIN": "nowhere.json"}, "nowhere.json does not exist"),
        ({"DATASETS.TEST": "nowhere.json"}, "nowhere.json does not exist"),
        ({"DATASETS.TRAIN": "coco_2017_train"}, "DETBENCH_DATA"),
        ({"DATASETS.TRAIN": "coco_2017_trian"}, "Did you mean coco_2017_train"),
        ({"DATASETS.TRAIN": "()"}, "DATASETS.TRAIN is empty"),
        ({"MODEL.WEIGHT": "nowhere.pth"}, "nowhere.pth does not exist"),
        ({"MODEL.WEIGHT": "s3://bucket/a.pth"}, "unknown scheme"),
        ({"MODEL.WEIGHT": "torchvision://resnet5"}, "Did you mean resnet50"),
        ({"MODEL.DEVICE": "gpu"}, "Use auto, cpu, mps, cuda"),
        ({"MODEL.RESNETS.NORM_FUNC": "FrozenBn"}, "Did you mean FrozenBN"),
        ({"MODEL.FPN.USE_GN": True, "MODEL.GROUP_NORM.NUM_GROUPS": 5}, "cannot split 16 channels"),
        ({"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 3}, "4 with the background"),
        ({"SOLVER.MAX_ITRE": 3}, "Did you mean SOLVER.MAX_ITER"),
        ({"SOLVER.BASE_LR": "fast"}, "it takes a number"),
        ({"PLUGINS": "no_such_module"}, "fails to import"),
    ],
    ids=str,
)
def test_wrong_settings(settings, message, refused):
    assert message in refused(settings)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.pop("categories"), "no list of categories"),
        (
            lambda data: [x.pop("image_id") for x in data["annotations"][2:]],
            "lack an image_id and a category_id",
        ),
        (lambda data: data["images"][1].update(id=1), "share the image id 1"),
        (lambda data: data["images"][1].update(file_name="gone.jpg"), "1 of the 12 images"),
        (lambda data: data["images"][1].update(width=50), "is 96x64, but annotated as 50x64"),
        (
            lambda data: [x.update(bbox=[0.1, 0.1, 0.5, 0.5]) for x in data["annotations"]],
            "in pixels",
        ),
        (lambda data: data.update(annotations=[]), "no object to train on"),
        (
            lambda data: [x.update(bbox=[500, 500, 9, 9]) for x in data["annotations"]],
            "outside their image",
        ),
        (lambda data: [x.update(name=str(x["id"])) for x in data["categories"]], "matched by name"),
    ],
)
def test_wrong_data(damage, message, refused, shapes, tmp_path):
    data = read(shapes)
    damage(data)
    shutil.copytree(shapes.with_suffix(""), tmp_path / "images")
    assert message in refused(
        {"DATASETS.TRAIN": write(tmp_path / "a.json", data), "MODEL.GEOMETRY": "aligned"}
    )


def test_a_refused_run_leaves_an_earlier_one_as_it_was(train, folder):
    train({"SOLVER.MAX_ITER": 1})
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert "does not exist" in train({"DATASETS.TRAIN": "nowhere.json"}, status=2).err
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def test_bad_json(refused, shapes, tmp_path):
    (tmp_path / "a.json").write_text(shapes.read_text()[:500])
    assert "not valid JSON" in refused({"DATASETS.TRAIN": tmp_path / "a.json"})


def test_weights_that_do_not_fit(refused, tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "a.pth")
    assert "[64, 3, 7, 7] in the file and [8, 3, 7, 7] in the model" in refused(
        {"MODEL.WEIGHT": tmp_path / "a.pth"}
    )


def test_a_misspelt_recipe(cli):
    message = cli("train", "--config", "finetune/mask_rcnn_R18_small.yaml", status=2).err
    assert "Did you mean finetune/mask_rcnn_R_18_FPN_small.yaml" in message


def test_an_output_folder_that_is_a_file(train, shapes):
    assert "Choose another folder" in train({"OUTPUT_DIR": shapes}, status=2).err


@pytest.mark.parametrize("name", ["config.yml", "labels.json", "validation.jsonl"])
def test_the_users_own_files_are_not_overwritten(name, train, shapes, folder):
    folder.mkdir()
    shutil.copy(shapes, folder / name)
    assert "what it did not write" in train(status=2).err
    assert (folder / name).read_text() == shapes.read_text()


def test_nor_is_their_own_report(train, folder):
    folder.mkdir()
    (folder / "report.html").write_text("mine")
    assert "no report is written" in train({"SOLVER.MAX_ITER": 1}).err
    assert (folder / "report.html").read_text() == "mine"


def test_settings_without_effect_are_named(train):
    assert (
        "SOLVER.STEPS has no effect without SOLVER.LR_DECAY step" in train({"SOLVER.STEPS": 2}).err
    )


def test_testing_without_a_checkpoint(cli, arguments, folder):
    assert "--ckpt" in cli("test", *arguments(), status=2).err
    assert not folder.exists()
