"""Schedules, splits, and what is measured and kept during a run."""

import json
import shutil

import pytest
import torch
from helpers import TINY, logged, pipeline, read, saved, tiny_model, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detbench import load_config
from detbench.data.build import build_datasets
from detbench.data.sampler import BatchPlan, Placement, SamplePlan

STEP_DECAY = {"SOLVER.LR_DECAY": "step"}


def validations(folder):
    return [json.loads(x) for x in (folder / "validation.jsonl").read_text().splitlines()]


def test_epochs_and_fractional_milestones(train, cli, folder, tmp_path):
    printed = train(STEP_DECAY | {"SOLVER.MAX_EPOCHS": 1.3, "SOLVER.STEPS": "0.5,7"})
    assert "Training for 8 steps (1.3 epochs)" in printed.out
    assert [x["lr"] for x in logged(folder)] == pytest.approx([1e-3] * 3 + [1e-4] * 3 + [1e-5] * 2)

    again = ["train", "--config", folder / "config.yml", "--skip-test", "SOLVER.LOG_PERIOD", 9]
    assert (
        "for 2 steps"
        in cli(*again, "DATASETS.TRAIN_FRACTION", 0.25, "OUTPUT_DIR", tmp_path / "a").out
    )
    assert "for 3 steps" in cli(*again, "SOLVER.MAX_ITER", 3, "OUTPUT_DIR", tmp_path / "b").out
    assert "for 9 steps" in cli(*again, "SOLVER.MAX_EPOCHS", 1.5).out


def test_unreachable_milestones_get_a_warning(train):
    warning = train(STEP_DECAY | {"SOLVER.STEPS": "0.5,60000", "SOLVER.MAX_ITER": 2}).err
    assert "ends before SOLVER.STEPS [60000]" in warning
    assert "fractions below 1" in train({"SOLVER.STEPS": 1.5}, status=2).err
    assert "would mean step 1" in train({"SOLVER.STEPS": "0.5,1.0"}, status=2).err


def test_a_time_limit_ends_with_a_scored_model_and_can_be_continued(train, folder, tmp_path):
    assert "MAX_MINUTES is up at step 1 of 4" in train({"SOLVER.MAX_MINUTES": 1e-6}, test=True).err
    assert saved(folder)["iteration"] == saved(folder, "model_best.pth")["iteration"] == 1
    train({"SOLVER.MAX_MINUTES": 60})
    train({"OUTPUT_DIR": tmp_path / "whole"})
    torch.testing.assert_close(
        saved(folder)["model"], saved(tmp_path / "whole")["model"], atol=0, rtol=0
    )


def test_a_split_is_seeded_disjoint_and_stable(shapes, tmp_path):
    def split(file=shapes, **settings):
        keys = {"TRAIN": f"{file}::{shapes.with_suffix('')}", "VAL_FRACTION": 0.25} | settings
        parts = build_datasets(load_config(TINY, {"DATASETS": keys}), train=True, test=True)
        return [set(x[0].annotations.file_names) for x in parts]

    training, held = split()
    assert (len(training), len(held), len(training | held)) == (9, 3, 12)
    assert split(SPLIT_SEED=1)[1] != held
    part, same = split(TRAIN_FRACTION=1 / 3)
    assert len(part) == 3 and part < training and same == held
    data = read(shapes)
    for record, field in [(x, "id") for x in data["images"]] + [
        (x, "image_id") for x in data["annotations"]
    ]:
        record[field] = 100 - record[field]
    assert split(write(tmp_path / "renumbered.json", data)) == [training, held]


def test_augmented_copies_stay_on_one_side_and_a_typed_share_replaces_a_recipes_test(
    shapes, tmp_path
):
    data = read(shapes)
    for image in data["images"]:
        name = f"{image['id'] % 4}_jpg.rf.{image['id']:x}.jpg"
        shutil.copy(shapes.with_suffix("") / image["file_name"], tmp_path / name)
        image["file_name"] = name
    keys = {"TRAIN": write(tmp_path / "a.json", data), "VAL_FRACTION": 0.4}
    parts = build_datasets(
        load_config("e2e_mask_rcnn_R_50_FPN_1x.yaml", {"DATASETS": keys}), train=True, test=True
    )
    training, held = ({name[0] for name in x[0].annotations.file_names} for x in parts)
    assert (len(training), len(held), len(training | held)) == (2, 2, 4)


def test_held_out_images_are_scored_as_a_file_of_their_own_would_be(
    train, cli, arguments, shapes, folder, tmp_path
):
    train(
        {
            "DATASETS.TEST": "()",
            "DATASETS.VAL_FRACTION": 0.5,
            "SOLVER.MAX_ITER": 30,
            "SOLVER.BASE_LR": 0.02,
            "MODEL.RESNETS.NORM_FUNC": "BN",
        },
        test=True,
    )
    results, data = folder / "inference" / "shapes_held_out", read(shapes)
    held = read(results / "images.json")
    data["images"] = [x for x in data["images"] if str(x["id"]) in held]
    data["annotations"] = [x for x in data["annotations"] if str(x["image_id"]) in held]
    cli(
        "test",
        *arguments(
            {"DATASETS.TEST": f"{write(tmp_path / 'own.json', data)}::{shapes.with_suffix('')}"}
        ),
    )
    assert read(results / "metrics.json") == read(folder / "inference/own/metrics.json")
    assert read(results / "metrics.json")["segm"]["AR100"] > 0


def test_validation_loss_is_the_models_and_changes_nothing(train, shapes, folder, tmp_path):
    bn = {"MODEL.RESNETS.NORM_FUNC": "BN"}
    train(bn | {"SOLVER.TEST_PERIOD": 2}, test=True)
    train(bn | {"OUTPUT_DIR": tmp_path / "unwatched"})
    torch.testing.assert_close(
        saved(folder)["model"], saved(tmp_path / "unwatched")["model"], atol=0, rtol=0
    )

    model, (_, make) = tiny_model(bn).eval(), pipeline(shapes)
    model.load_state_dict(saved(folder)["model"])
    terms = model(
        make(
            BatchPlan([SamplePlan.of(Placement(i, (64, 96)), 4, i) for i in range(12)], (64, 96), 4)
        )
    )
    expected = {k: (x.total / x.count).item() for k, x in terms.items() if k.startswith("loss_")}
    assert [x["iteration"] for x in validations(folder)] == [2, 4]
    last = validations(folder)[-1]
    assert {name: last[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert last["segm_AP"] == read(folder / "inference/shapes/metrics.json")["segm"]["AP"]

    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [x.value for x in board.Scalars("train/loss")] == pytest.approx(
        [x["loss"] for x in logged(folder)]
    )
    assert [x.step for x in board.Scalars("shapes/bbox_AP")] == [2, 4]


@pytest.mark.parametrize("interrupted", [False, True])
def test_early_stopping_keeps_the_best_and_the_last(interrupted, train, folder, monkeypatch):
    scores = iter([0, 0, 0, 0.2, 0.4, 0.3, 0.4, 0.9])

    def scripted(*_):
        return {"shapes": {"bbox": dict.fromkeys(("AP", "AP50", "AP75"), next(scores))}}

    monkeypatch.setattr("detbench.training.validation.evaluate_model", scripted)
    monkeypatch.setattr("detbench.training.validation.write_report", lambda *_: None)
    monkeypatch.setattr("detbench.training.validation._LOSS_IMAGES", 1)
    settings = {"SOLVER.TEST_PERIOD": 1, "SOLVER.EARLY_STOP": 2, "SOLVER.MAX_ITER": 20}
    if interrupted:
        train(settings | {"SOLVER.MAX_ITER": 6}, test=True)
    assert "has not risen since step 5" in train(settings, test=True).out
    assert (saved(folder, "model_best.pth")["iteration"], saved(folder)["iteration"]) == (5, 7)
    assert "Raise SOLVER.EARLY_STOP" in train(settings).out


def test_early_stopping_needs_evaluations(train):
    assert "SOLVER.TEST_PERIOD" in train({"SOLVER.EARLY_STOP": 2}, status=2).err
    settings = {"SOLVER.EARLY_STOP": 2, "SOLVER.TEST_PERIOD": 1, "DATASETS.TEST": "()"}
    assert "DATASETS.VAL_FRACTION" in train(settings, status=2).err


def test_a_crowded_image_gets_a_warning_and_a_higher_limit_is_scored(
    train, cli, shapes, folder, tmp_path
):
    data = read(shapes)
    boxes = [[x, y, 4, 4] for x in range(0, 90, 6) for y in range(0, 60, 6)]
    data["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    data["images"] = data["images"][:1]
    file = write(tmp_path / "crowded.json", data)
    own = {"DATASETS.TEST": f"{file}::{shapes.with_suffix('')}", "SOLVER.MAX_ITER": 1}
    assert "has 150 objects, but at most 10" in train(own, test=True).err
    more = {
        "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 300,
        "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 300,
        "MODEL.ROI_HEADS.NMS": 0,
        "MODEL.ROI_HEADS.SCORE_THRESH": 0,
    }
    train(own | more, test=True)
    assert "AR300" in read(folder / "inference/crowded/metrics.json")["bbox"]
    assert len(read(folder / "inference/crowded/segm.json")) == 300

    perfect = write(tmp_path / "r.json", [x | {"score": 1} for x in data["annotations"]])
    for limit, ap in ((100, 67 / 101), (150, 1)):
        printed = cli("evaluate", file, perfect, "--json", "--max-detections", limit).out
        assert json.loads(printed)["bbox"]["AP"] == pytest.approx(ap)
