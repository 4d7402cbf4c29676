import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask
from torchvision.models.detection import _utils as their_utils
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.roi_heads import paste_masks_in_image

from detbench.data import rle
from detbench.inference.masks import encode_masks
from detbench.ops import kernels, overlaps
from detbench.ops.boxes import BoxCoder, pairwise_iou
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.modes import PLAIN
from detbench.ops.nms import nms_mask
from detbench.ops.roi_align import Pooling, RoIs, roi_align_by_level
from detbench.structures import Pyramid


def random_boxes(*shape, within=100.0):
    corner = torch.rand(*shape, 2) * within * 0.7
    return torch.cat([corner, corner + 1 + torch.rand(*shape, 2) * within * 0.3], -1)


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
def test_roi_align_twin_is_torchvisions(aligned, ratio, count):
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


def test_one_head_with_adaptive_sampling_leaves_the_others_their_twin():
    pyramid, corners = Pyramid.of([torch.randn(1, 5, 24, 32)]), random_boxes(9, within=90)
    rois = RoIs(corners, *torch.zeros(2, 9, dtype=torch.long))
    fixed, adaptive = ((rois, Pooling((1 / 4,), 7, ratio, False)) for ratio in (2, 0))
    expected = kernels.roi_align_at_once(pyramid, [fixed]) + roi_align_by_level(pyramid, [adaptive])
    torch.testing.assert_close(
        PLAIN.roi_align(pyramid, [fixed, adaptive]), expected, atol=0, rtol=0
    )


def assert_pasted(masks, boxes, geometry, expected):
    """Encoded masks must be pycocotools' encoding of the expected probabilities, thresholded."""
    sizes = torch.tensor([[60, 80]]).expand(len(masks), 2)
    for threshold in (0.3, 0.5):
        found = encode_masks(masks, boxes, sizes, GEOMETRIES[geometry], threshold)
        for ours, theirs in zip(found, expected, strict=True):
            pixels = coco_mask.decode(ours)
            assert coco_mask.encode(pixels)["counts"].decode() == ours["counts"]
            sure = ((theirs - threshold).abs() > 1e-3).numpy()
            assert np.array_equal(pixels[sure], (theirs > threshold).numpy()[sure])


def test_pasting_is_torchvisions():
    masks, boxes = torch.rand(30, 14, 14), random_boxes(30, within=80).clamp(max=59)
    theirs = paste_masks_in_image(masks[:, None], boxes, (60, 80))[:, 0]
    assert_pasted(masks, boxes, "torchvision", theirs)


def test_aligned_pasting_samples_at_pixel_centres():
    masks, boxes = torch.rand(40, 14, 14), random_boxes(40, within=100) - 10
    masks[:3], boxes[:3] = 1, torch.tensor([[-9.0, -9, 99, 99], [5, -9, 9, 99], [90, 70, 99, 99]])
    centres = torch.from_numpy(np.stack(np.meshgrid(np.arange(80), np.arange(60)), -1) + 0.5)
    near, far = boxes[:, None, None, :2], boxes[:, None, None, 2:]
    grid = (centres.float() - near) / (far - near) * 2 - 1
    theirs = F.grid_sample(masks[:, None], grid, align_corners=False)[:, 0]
    assert_pasted(masks, boxes, "aligned", theirs)


@given(st.lists(arrays(bool, array_shapes(min_dims=2, max_dims=2)), min_size=1, max_size=4))
def test_edges_become_pycocotools_rles(masks):
    """Each column's edges are listed by themselves, so that some meet and cancel."""
    masks = [mask.repeat(1 + 300 * (i % 2), 0) for i, mask in enumerate(masks)]  # for long runs
    owners, edges = [], []
    for owner, mask in enumerate(masks):
        x, y = np.diff(mask.T, prepend=False, append=False).nonzero()
        edges.append(x * len(mask) + y)
        owners.append(np.full(len(x), owner))
    sizes = np.array([mask.shape for mask in masks])
    found = rle.compress_edges(np.concatenate(owners), np.concatenate(edges), sizes)
    for ours, mask in zip(found, masks, strict=True):
        theirs = coco_mask.encode(np.asfortranarray(mask, np.uint8))
        assert ours == {"size": theirs["size"], "counts": theirs["counts"].decode()}


def test_pasting_in_several_passes_and_of_no_masks(monkeypatch):
    masks, boxes = torch.rand(30, 14, 14), random_boxes(30, within=80)
    places = torch.randint(40, 90, (30, 2)), GEOMETRIES["legacy"], 0.5
    at_once = encode_masks(masks, boxes, *places)
    monkeypatch.setattr("detbench.inference.masks._COLUMNS_AT_ONCE", 40)
    assert encode_masks(masks, boxes, *places) == at_once
    assert encode_masks(masks[:0], boxes[:0], places[0][:0], *places[1:]) == []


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
