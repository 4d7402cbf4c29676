"""Boxes, anchors, NMS, ROIAlign and matching, against other libraries."""

import pytest
import torch
import torchvision
from support.helpers import random_boxes
from torchvision.models.detection import _utils as their_utils
from torchvision.models.detection.anchor_utils import AnchorGenerator

from detbench.ops import kernels, overlaps
from detbench.ops.boxes import BoxCoder, pairwise_iou
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.modes import PLAIN
from detbench.ops.nms import nms_mask
from detbench.ops.roi_align import Pooling, RoIs, roi_align_by_level
from detbench.structures import Pyramid


def test_iou_is_torchvisions():
    a, b = random_boxes(1, 7), random_boxes(1, 30)
    torch.testing.assert_close(pairwise_iou(a, b)[0], torchvision.ops.box_iou(a[0], b[0]))


def test_box_coding_is_torchvisions():
    weights, boxes, reference = (10.0, 10.0, 5.0, 5.0), random_boxes(20), random_boxes(20)
    ours, theirs = BoxCoder(weights), their_utils.BoxCoder(weights)
    torch.testing.assert_close(
        ours.encode(boxes, reference), theirs.encode_single(boxes, reference)
    )
    deltas = torch.randn(20, 4) * 20  # large enough to meet the cap on growth
    torch.testing.assert_close(
        ours.decode(deltas, reference),
        theirs.decode_single(deltas, reference),
        atol=1e-3,
        rtol=1e-5,
    )


def test_anchors_of_other_libraries():
    sizes, ratios = (32.0, 50.0), (0.5, 1.0, 2.0)
    theirs = AnchorGenerator((sizes,), (ratios,)).cell_anchors[0]
    torch.testing.assert_close(GEOMETRIES["torchvision"].cell_anchors(8, sizes, ratios), theirs)
    halves = torch.tensor([[s / r**0.5 / 2, s * r**0.5 / 2] for s in sizes for r in ratios])
    torch.testing.assert_close(
        GEOMETRIES["aligned"].cell_anchors(8, sizes, ratios), torch.cat([-halves, halves], 1)
    )


def test_nms_ignores_invalid_boxes():
    boxes = torch.tensor([[[0, 0, 10, 10], [0, 0, 10, 9], [0, 1, 10, 9], [20, 20, 30, 30.0]]])
    valid = torch.tensor([[False, True, True, True]])
    assert nms_mask(boxes, valid, 0.5).tolist() == [[False, True, False, True]]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [1, 2, 3])
@pytest.mark.parametrize("count", [0, 40])
def test_the_reference_roi_align_is_torchvisions(aligned, ratio, count):
    levels = [torch.randn(2, 5, 24 // s, 32 // s, requires_grad=True) for s in (1, 2, 4)]
    corners = random_boxes(count, within=180) - 20  # Some cross each border.
    corners[::5, 2:] = corners[::5, :2] + 0.1
    rois = RoIs(corners, torch.randint(2, (count,)), torch.randint(2, (count,)))
    requests = [(rois, Pooling((1 / 4, 1 / 8), size, ratio, aligned)) for size in (7, 3)]
    probe = [torch.randn(count, 5, size, size) for size in (7, 3)]

    ours, theirs = (
        f(Pyramid.of(levels), requests) for f in (kernels.roi_align_at_once, roi_align_by_level)
    )

    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(x, levels[:2], probe) for x in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_one_head_with_adaptive_sampling_leaves_the_others_the_reference():
    pyramid, corners = Pyramid.of([torch.randn(1, 5, 24, 32)]), random_boxes(9, within=90)
    rois = RoIs(corners, *torch.zeros(2, 9, dtype=torch.long))
    fixed, adaptive = ((rois, Pooling((1 / 4,), 7, ratio, False)) for ratio in (2, 0))
    expected = kernels.roi_align_at_once(pyramid, [fixed]) + roi_align_by_level(pyramid, [adaptive])
    torch.testing.assert_close(
        PLAIN.roi_align(pyramid, [fixed, adaptive]), expected, atol=0, rtol=0
    )


def test_the_matchers_work_follows_the_real_objects(monkeypatch):
    compared = []

    def counting_iou(objects, candidates):
        compared.append(objects.shape[1])
        return pairwise_iou(objects, candidates)

    monkeypatch.setattr(overlaps, "pairwise_iou", counting_iou)
    valid = torch.arange(512) < torch.tensor([[40], [3]])
    objects, candidates = random_boxes(2, 512), random_boxes(1, 100)
    *_, object_iou = overlaps.best_overlaps(objects, valid, candidates, True)
    assert compared == [32, 8]
    expected = torchvision.ops.box_iou(objects[valid], candidates[0]).amax(1)
    torch.testing.assert_close(object_iou[valid], expected)
    assert (object_iou[~valid] == -1).all()
