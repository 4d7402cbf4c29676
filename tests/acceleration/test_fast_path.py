"""The fast path must compute what the plain path does, or not be used."""

import copy
from functools import partial

import pytest
import torch
from support.comparisons import TORCHVISION, assert_agree, assert_runs_agree, losses_and_gradients
from support.helpers import everywhere, first_batch, pipeline, tiny_model

from detbench.acceleration.accelerate import AccelerationOptions
from detbench.ops.modes import FAST
from detbench.runtime.device import policy_for
from detbench.training import fast_path
from detbench.training.fast_path import choose_options
from detbench.training.losses import LossModule, compute_losses

LIVE_NORMS = everywhere("BN")


@pytest.mark.slow
def test_compiled_by_inductor_in_one_graph_it_gives_the_plain_result(shapes):
    # Frozen and live norms at once, and more RoI slots than proposals, so that some are padding.
    settings = LIVE_NORMS | {
        "MODEL.RESNETS.NORM_FUNC": "FrozenBN",
        "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": 12,
    }
    sampler, make = pipeline(shapes)
    plain, batch = tiny_model(settings), make(next(sampler.plans())._replace(slots=8))
    fast = copy.deepcopy(plain)
    scalar = {"cpp.simdlen": 1}  # Vector code takes the C++ compiler twice as long.
    forward = partial(compute_losses, fast, mode=FAST)
    compiled = torch.compile(forward, fullgraph=True, dynamic=False, options=scalar)
    assert not batch.valid.all()
    assert_agree(
        losses_and_gradients(fast, compiled, batch),
        losses_and_gradients(plain, partial(compute_losses, plain, mode=TORCHVISION), batch),
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        LIVE_NORMS,
        {"MODEL.RPN.FPN_POST_NMS_PER_BATCH": True, "MODEL.ROI_MASK_HEAD.USE_GN": True},
    ],
)
def test_padded_slots_change_nothing(settings, shapes):
    sampler, make = pipeline(shapes)
    plan, plain = next(sampler.plans()), tiny_model(settings)
    fast = copy.deepcopy(plain)
    assert_agree(
        losses_and_gradients(
            fast, partial(compute_losses, fast, mode=FAST), make(plan._replace(slots=40))
        ),
        losses_and_gradients(plain, partial(compute_losses, plain, mode=TORCHVISION), make(plan)),
    )


def test_training_fast_and_plain_agree_and_trial_steps_leave_no_trace(train, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    settings = LIVE_NORMS | {
        "INPUT.MIN_SIZE_TRAIN": (32, 64, 96),
        "SOLVER.IMS_PER_BATCH": 1,
        "SOLVER.MAX_ITER": 6,
        "SOLVER.BASE_LR": 0,  # Momentum still gathers every gradient.
    }
    train(settings | {"ACCELERATE": "off", "OUTPUT_DIR": tmp_path / "plain"})
    printed = train(settings | {"ACCELERATE": "on", "OUTPUT_DIR": tmp_path / "fast"})

    assert "fast path agrees" in printed.out
    assert "the others take the plain path" in printed.err
    assert_runs_agree(tmp_path)


def test_auto_runs_plain_on_a_cpu(train):
    assert "fast path" not in train({"SOLVER.MAX_ITER": 1}).out


def test_adaptive_pooling_cannot_be_fast(train):
    settings = {"ACCELERATE": "on", "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0}
    assert "POOLER_SAMPLING_RATIO" in train(settings, status=2).err


def test_auto_spends_only_what_the_schedule_repays(shapes, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    objective = LossModule(tiny_model(LIVE_NORMS), torch.device("cpu"), torch.float32)
    examples, before = [first_batch(shapes)], copy.deepcopy(objective.state_dict())
    choose = partial(choose_options, "auto", policy_for(torch.device("cuda")), objective, examples)
    assert not choose(20)
    assert choose(10**7) == AccelerationOptions(compile=True, capture=True)
    torch.testing.assert_close(objective.state_dict(), before, atol=0, rtol=0)

    monkeypatch.setattr(
        fast_path, "_time_plain_pass", lambda *_: 0.1
    )  # 1,000 passes then save 25 s.
    assert choose(1000) == AccelerationOptions(compile=False, capture=True)
    for seconds, pays in ((80, True), (30, False)):  # The first time is that of a cold cache.
        fast_path.compile_time(objective, examples).record(seconds)
        assert choose(1000).compile == pays
