"""Compares tensors, passes through a model, and whole runs."""

from dataclasses import replace

import pytest
import torch

from detbench.ops import roi_align
from detbench.ops.modes import PLAIN
from support.helpers import logged, saved

TORCHVISION = replace(PLAIN, roi_align=roi_align.roi_align_by_level)


def losses_and_gradients(model, forward, batch):
    terms = forward(batch)
    gradients = torch.autograd.grad(terms.loss(terms.counts), list(model.parameters()))
    return terms.totals, terms.counts, gradients, dict(model.named_buffers())


def assert_agree(fast, plain):
    torch.testing.assert_close(fast[:2], plain[:2], rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(fast[2], plain[2], strict=True):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm() + 1e-6
    torch.testing.assert_close(fast[3], plain[3], rtol=1e-4, atol=1e-5)


def assert_runs_agree(root):
    fast, plain = ([x["loss"] for x in logged(root / name)] for name in ("fast", "plain"))
    assert fast == pytest.approx(plain, rel=1e-3)
    fast, plain = saved(root / "fast"), saved(root / "plain")
    torch.testing.assert_close(fast["model"], plain["model"], rtol=1e-4, atol=1e-4)
    for name, momentum in plain["optimizer"]["momentum"].items():
        assert (fast["optimizer"]["momentum"][name] - momentum).norm() <= 2e-3 * momentum.norm()


def assert_near(found, expected, error):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= error * expected.norm()


def assert_identical(ours, theirs):
    for part in ("model", "optimizer"):
        torch.testing.assert_close(saved(ours)[part], saved(theirs)[part], atol=0, rtol=0)
