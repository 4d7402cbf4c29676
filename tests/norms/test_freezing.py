"""`MODEL.BATCH_NORM.FREEZE_AFTER`: live batch norm first, and fixed statistics for the rest."""

import shutil
from itertools import islice

import pytest
import torch
from support.comparisons import assert_runs_agree
from support.helpers import everywhere, on_ranks, pipeline, saved, tiny_model

from detbench import load_weights
from detbench.acceleration.accelerate import AccelerationOptions

FREEZING = everywhere("SyncBN") | {
    "MODEL.BATCH_NORM.FREEZE_AFTER": 0.5,
    "MODEL.BATCH_NORM.PRECISE_BATCHES": 3,
    "SOLVER.MAX_ITER": 6,
    "SOLVER.CHECKPOINT_PERIOD": 1,
}
HAS_REAL_GPU = torch.cuda.is_available()  # Its atomic sums are not repeatable.
NORM = "backbone.body.stem.bn1"


def at_step(folder, step):
    return saved(folder, f"model_{step:07d}.pth")["model"]


def cut_back(folder, step):
    """Return a copy of a run, as it was when a kill came just after a step's checkpoint."""
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}_{step}"))
    kept = f"model_{step:07d}.pth"
    for file in copy.glob("model_*.pth"):
        if file.name > kept:
            file.unlink()
    (copy / "last_checkpoint").write_text(kept)
    return copy


def test_the_statistics_are_measured_and_then_stay_while_the_rest_trains(train, shapes, folder):
    train(FREEZING | {"SOLVER.TEST_PERIOD": 5})
    model = tiny_model(FREEZING)
    load_weights(model, folder / "model_0000003.pth")
    sampler, make = pipeline(shapes)
    batches = map(make, islice(sampler.plans(3), 3))
    stem = model.backbone.body.stem
    seen = torch.cat([stem.conv1(model.normalize(x.images, x.sizes)) for x in batches]).double()

    first, last = at_step(folder, 4), saved(folder)["model"]
    expected = seen.var((0, 2, 3)).float()
    torch.testing.assert_close(first[f"{NORM}.running_var"], expected, rtol=1e-4, atol=0)
    assert all(torch.equal(first[name], last[name]) for name in first if "running" in name)
    assert not torch.equal(first[f"{NORM}.weight"], last[f"{NORM}.weight"])


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_run_that_resumes_around_that_point_ends_alike(step, train, folder):
    train(FREEZING)
    copy = cut_back(folder, step)
    assert f"at iteration {step}" in train(FREEZING | {"OUTPUT_DIR": copy}).out
    torch.testing.assert_close(saved(copy)["model"], saved(folder)["model"], rtol=0, atol=0)


def test_the_warning_about_small_batches_names_the_key_until_it_is_set(train, tmp_path):
    assert "FREEZE_AFTER 0.1" in train(everywhere("BN") | {"SOLVER.MAX_ITER": 1}).err
    assert "too few" not in train(FREEZING | {"OUTPUT_DIR": tmp_path / "b"}).err
    idle = {"MODEL.BATCH_NORM.FREEZE_AFTER": 0.5, "OUTPUT_DIR": tmp_path / "c"}
    assert "has no effect" in train(idle).err


def test_stale_statistics_are_recalibrated_when_they_go_live_again(train, folder, tmp_path):
    train(FREEZING)
    tuned = {"MODEL.WEIGHT": folder / "model_final.pth", "OUTPUT_DIR": tmp_path / "tuned"}
    assert "Recalibrated 31 " in train(tuned | {"SOLVER.MAX_ITER": 1}).out
    assert "Recalibrated" not in train(FREEZING | {"SOLVER.MAX_ITER": 7}).out
    assert "Recalibrated 31 " in train(FREEZING | {"SOLVER.MAX_ITER": 16}).out


def test_a_share_of_zero_freezes_before_the_first_step(train, folder):
    train(FREEZING | {"MODEL.BATCH_NORM.FREEZE_AFTER": 0})
    first, last = (x[f"{NORM}.running_var"] for x in (at_step(folder, 1), saved(folder)["model"]))
    assert torch.equal(first, last) and not torch.equal(first, torch.ones_like(first))


def test_a_run_that_ends_too_early_to_freeze_says_so(train):
    assert "has not frozen" in train(FREEZING | {"SOLVER.MAX_MINUTES": 1e-6}).err


NO_COLLECTIVES = """
from detbench.norms import batch
from detbench.training import precise_bn

def freeze_and_forbid(model, freeze=precise_bn.freeze_statistics):
    freeze(model)
    batch._sum_over_ranks = None

precise_bn.freeze_statistics = freeze_and_forbid
"""


@pytest.mark.slow
def test_two_ranks_take_the_same_steps_and_stop_communicating(train, arguments, folder, tmp_path):
    train(FREEZING)
    (tmp_path / "forbid.py").write_text(NO_COLLECTIVES)
    two = tmp_path / "two"
    settings = FREEZING | {"OUTPUT_DIR": two, "PLUGINS": tmp_path / "forbid.py"}
    assert on_ranks(2, {"": ["train", "--skip-test", *arguments(settings)]}, tmp_path) == {"": 0}
    torch.testing.assert_close(saved(two)["model"], saved(folder)["model"], rtol=1e-3, atol=1e-3)

    copies = [cut_back(two, step) for step in (2, 3, 4)]
    commands = {
        copy.name: ["train", "--skip-test", *arguments(FREEZING | {"OUTPUT_DIR": copy})]
        for copy in copies
    }
    on_ranks(2, commands, tmp_path)
    for copy in copies:
        torch.testing.assert_close(saved(copy)["model"], saved(two)["model"], rtol=0, atol=0)


@pytest.mark.long
def test_graphs_are_captured_again_for_the_frozen_step(gpu, train, tmp_path, monkeypatch):
    options = AccelerationOptions(compile=False, capture=True)
    monkeypatch.setattr("detbench.training.fast_path.choose_options", lambda *_: options)
    fast = tmp_path / "fast"
    # At a rate of 0, rounding cannot grow from step to step. Momentum still gathers each gradient.
    on_gpu = FREEZING | {"MODEL.DEVICE": "cuda", "ACCELERATE": "on", "SOLVER.BASE_LR": 0}
    assert train(on_gpu | {"OUTPUT_DIR": fast}).out.count("The fast path agrees") == 2
    train(on_gpu | {"ACCELERATE": "off", "OUTPUT_DIR": tmp_path / "plain"})
    assert_runs_agree(tmp_path)
    assert torch.equal(*(at_step(fast, step)[f"{NORM}.running_var"] for step in (4, 5)))

    exactly = {"rtol": 2e-3, "atol": 1e-4} if HAS_REAL_GPU else {"rtol": 0, "atol": 0}
    for step in (2, 4):
        copy = cut_back(fast, step)
        train(on_gpu | {"OUTPUT_DIR": copy})
        torch.testing.assert_close(saved(copy)["model"], saved(fast)["model"], **exactly)
        momenta = (saved(run)["optimizer"]["momentum"] for run in (copy, fast))
        torch.testing.assert_close(*momenta, **exactly)
