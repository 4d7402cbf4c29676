"""`detbench bench`."""

import json
import math

import torch
from support.helpers import (
    TINY,
    first_batch,
    tiny_model,
)

from detbench.training.losses import LossModule
from detbench.workflows.bench import count_step_flops


def test_bench_reports_speed_and_memory_without_data_or_files(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = json.loads(cli("bench", "--config", TINY, "--steps", 2, "--json").out)
    assert all(
        result[x]["images_per_second"] > 0 < result[x]["peak_mib"] for x in ("step", "with_loader")
    )
    assert 0 < result["flops_per_second"]["step"] < result["flops_per_second"]["convolution"]
    assert not list(tmp_path.iterdir())


def test_a_step_counts_as_the_flops_of_the_direct_method(shapes):
    """An RPN on a frozen body, whose only backward pass is at the sampled anchors."""
    settings = {"MODEL.RPN_ONLY": True, "MODEL.MASK_ON": False}
    model = tiny_model(settings | {"MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 128})
    model.backbone.requires_grad_(False)
    objective = LossModule(model, torch.device("cpu"), torch.float32)
    pixels = 2 * sum(math.ceil(64 / x) * math.ceil(96 / x) for x in (4, 8, 16, 32, 64))
    fpn_and_rpn = 2 * pixels * 2 * 9 * 128 * 128  # The body and the 1x1 layers add a little.
    assert fpn_and_rpn < count_step_flops(objective, first_batch(shapes)) < 1.15 * fpn_and_rpn
