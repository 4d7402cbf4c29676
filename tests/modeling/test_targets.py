"""Anchors, matching and sampling."""

import numpy as np
import pytest
import torch
import torchvision
from support.helpers import random_boxes, tiny_model
from torchvision.models.detection._utils import Matcher as TheirMatcher

from detbench.modeling.matcher import Matcher
from detbench.modeling.rpn.head import RPNHead
from detbench.modeling.sampler import Sampler, random_keys
from detbench.ops.modes import PLAIN
from detbench.structures import Pyramid


@pytest.mark.parametrize("keep_best", [False, True])
def test_matcher_is_torchvisions_and_ignores_padding(keep_best):
    counts, objects, candidates = (70, 3, 0), random_boxes(3, 70), random_boxes(1, 500)
    valid = torch.arange(70) < torch.tensor(counts)[:, None]
    objects[~valid] = torch.nan

    slot, positive, negative = Matcher(0.5, 0.3, keep_best)(objects, valid, candidates, PLAIN)

    for image, count in enumerate(counts[:2]):
        theirs = TheirMatcher(0.5, 0.3, keep_best)(
            torchvision.ops.box_iou(objects[image, :count], candidates[0])
        )
        assert torch.equal(positive[image], theirs >= 0)
        assert torch.equal(negative[image], theirs == TheirMatcher.BELOW_LOW_THRESHOLD)
        assert torch.equal(slot[image][theirs >= 0], theirs[theirs >= 0])
    assert negative[2].all()


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"),
    [(9, 50, (4, 12)), (2, 50, (2, 14)), (9, 3, (4, 3)), (0, 0, (0, 0))],
)
def test_sampler_fills_its_quota_with_positives_first(positives, negatives, expected):
    kind = torch.tensor([1] * positives + [0] * negatives + [-1] * (80 - positives - negatives))[
        torch.randperm(80)
    ]
    keys = random_keys(torch.tensor([5]), torch.arange(80)[None])

    index, positive, sampled = (
        x[0] for x in Sampler(16, 0.25)(keys, kind[None] == 1, kind[None] == 0)
    )

    assert kind[index[sampled]].tolist() == [1] * expected[0] + [0] * expected[1]
    assert positive.tolist() == [True] * expected[0] + [False] * (16 - expected[0])
    assert len(set(index[sampled].tolist())) == sum(expected)


def test_sampling_is_uniform_and_neighbours_are_independent():
    seeds = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=20000))
    ids = torch.cat([torch.arange(32), torch.arange(1, 29) * 4096, -1 - torch.arange(4)])
    keys = random_keys(seeds, ids[None])
    chosen = (keys >= keys.topk(16).values[:, -1:]).double()
    assert (chosen.sum(1) == 16).all()
    together = chosen.T @ chosen / len(seeds)
    expected = torch.full((64, 64), 16 * 15 / (64 * 63)).fill_diagonal_(16 / 64)
    assert ((together - expected).abs() < 5 * (expected * (1 - expected) / len(seeds)).sqrt()).all()


def test_anchors_keep_their_identity_on_a_larger_canvas():
    generator = tiny_model().rpn.anchor_generator
    small, large = (
        generator([torch.empty(1, 1, h // s, w // s) for s in generator.strides])
        for h, w in [(64, 128), (128, 192)]
    )
    boxes = dict(zip(large.ids.tolist(), large.boxes.tolist(), strict=True))
    assert len(boxes) == len(large.ids)
    assert [boxes[x] for x in small.ids.tolist()] == small.boxes.tolist()


def test_rpn_head_at_sampled_anchors_equals_plain_convolutions():
    head = RPNHead(6, 3)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    levels = [torch.randn(2, 6, h, w, requires_grad=True) for h, w in [(5, 7), (3, 4), (1, 2)]]
    dense = []
    for level in levels:
        hidden = head.conv(level).relu()
        logits, deltas = (x(hidden).permute(0, 2, 3, 1) for x in (head.cls_logits, head.bbox_pred))
        dense.append(torch.cat([logits.reshape(2, -1, 1), deltas.reshape(2, -1, 4)], 2))
        torch.testing.assert_close(head(level), dense[-1])
    index, probe = torch.stack([torch.randperm(147), torch.randperm(147)]), torch.randn(2, 147, 5)
    theirs = torch.stack([image[i] for image, i in zip(torch.cat(dense, 1), index, strict=True)])

    ours = head.at(Pyramid.of(levels), index)

    torch.testing.assert_close(ours, theirs)
    gradients = (
        torch.autograd.grad(x, [*levels, *head.parameters()], probe) for x in (ours, theirs)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
