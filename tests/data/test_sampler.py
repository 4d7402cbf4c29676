"""Which images make up each batch, and on which canvas."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from support.helpers import pipeline

from detbench.data.sampler import GlobalBatchSampler


def sampler(**changes):
    sizes = np.random.default_rng(0).integers(300, 640, (50, 2))
    return replace(
        GlobalBatchSampler(sizes, np.arange(50) % 7, 4, 0, (640, 800), 1333, 0.5, 0, True, 32),
        **changes,
    )


def test_every_image_comes_equally_often_in_batches_of_one_aspect():
    plans = list(islice(sampler().plans(), 125))
    assert all(len({view.size[0] < view.size[1] for view in plan.samples}) == 1 for plan in plans)
    seen = Counter(view.sources[0].image for plan in plans for view in plan.samples)
    assert len(seen) == 50
    assert set(seen.values()) <= {9, 10, 11}
    views = [view for plan in plans for view in plan.samples]
    assert {640, 800} <= {min(view.size) for view in views}
    assert 0.4 < np.mean([view.sources[0].flip_x for view in views]) < 0.6


def test_each_epoch_and_seed_shuffles_anew():
    def order(seed):
        plans = sampler(group_by_aspect=False, batch_size=50, seed=seed).plans()
        return [tuple(view.sources[0].image for view in plan.samples) for plan in islice(plans, 2)]

    epochs = order(0) + order(1)
    assert len(set(epochs)) == 4
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)


def test_planning_can_start_at_any_step():
    assert list(islice(sampler().plans(17), 5)) == list(islice(sampler().plans(), 17, 22))


@pytest.mark.parametrize("most", [1, 2, 4])
def test_canvases_are_few_and_hold_every_batch(most):
    plans = list(islice(sampler().with_canvases(most).plans(), 1000))
    assert len({plan.canvas for plan in plans}) == most
    assert all(
        np.less_equal(view.size, plan.canvas).all() for plan in plans for view in plan.samples
    )


def test_the_share_of_padding_is_that_of_the_batches_pixels(shapes):
    plan, make = pipeline(shapes, {"INPUT.MIN_SIZE_TRAIN": (40, 64), "DATALOADER.CANVASES": 2})
    batches = [make(x) for x in islice(plan.plans(), 200)]
    blank = sum((x.images.amax(-1) == 0).sum() for x in batches) / sum(
        x.images[..., 0].numel() for x in batches
    )
    assert 0.1 < plan.padding_share() == pytest.approx(blank.item(), abs=1e-3)
