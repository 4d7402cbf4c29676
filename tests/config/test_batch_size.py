"""Scaling a schedule to another batch size."""

import pytest

from detbench import load_config
from detbench.assembly.resolve import resolve


def solver(*overrides):
    return resolve(
        load_config("e2e_mask_rcnn_R_50_FPN_1x.yaml", [f"SOLVER.{x}" for x in overrides])
    ).SOLVER


def test_one_switch_rescales_to_the_original_single_gpu_schedule():
    scaled = solver("IMS_PER_BATCH=2", "SCALE_TO_BATCH=True")
    assert (scaled.BASE_LR, scaled.MAX_ITER, scaled.STEPS, scaled.WARMUP_ITERS) == (
        0.0025,
        720000,
        (480000, 640000),
        4000,
    )
    assert solver("IMS_PER_BATCH=2", "SCALE_TO_BATCH=True", "MAX_ITER=7").MAX_ITER == 7


def test_a_scaled_run_is_not_scaled_again_from_its_own_config(train, folder):
    printed = train({"SOLVER.IMS_PER_BATCH": 4, "SOLVER.SCALE_TO_BATCH": True})
    assert "Training for 2 steps (0.7 epochs) of 4 images at a rate of 0.002" in printed.out
    again = resolve(load_config(folder / "config.yml")).SOLVER
    assert (again.MAX_ITER, again.BASE_LR) == (2, 0.002)


@pytest.mark.parametrize(
    ("settings", "warned"),
    [({}, True), ({"SOLVER.BASE_LR": 0.004}, False), ({"SOLVER.IMS_PER_BATCH": 3}, False)],
)
def test_a_batch_far_from_the_recipes_gets_a_warning(settings, warned, train):
    assert (
        "SOLVER.SCALE_TO_BATCH"
        in train({"SOLVER.IMS_PER_BATCH": 8, "SOLVER.MAX_ITER": 1} | settings).err
    ) == warned
