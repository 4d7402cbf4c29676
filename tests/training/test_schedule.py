"""Epochs, milestones and time limits."""

import pytest
import torch
from support.helpers import logged, saved

STEP_DECAY = {"SOLVER.LR_DECAY": "step"}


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
