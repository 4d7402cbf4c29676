"""Pasting masks into an image, as run-length encodings."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask
from support.helpers import random_boxes
from torchvision.models.detection.roi_heads import paste_masks_in_image

from detbench.data import rle
from detbench.inference.masks import encode_masks
from detbench.ops.geometry import GEOMETRIES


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
