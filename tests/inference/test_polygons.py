"""Outlines are filled again by pycocotools, and compared with the masks that they came from."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from support.helpers import encode_rle

from detbench.inference.polygons import joined, outline


def filled(polygons, size):
    parts = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], *size)
    return coco_mask.decode(coco_mask.merge(parts)) > 0


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 9), (20, 30), (48, 32)])
def test_a_rectangle_gives_its_four_corners(width, height):
    mask = np.zeros((32, 48), bool)
    mask[-height:, :width] = True
    (polygon,) = outline(encode_rle(mask))
    top = 32 - height
    assert sorted(polygon.tolist()) == [[0, top], [0, 32], [width, top], [width, 32]]


@pytest.mark.parametrize("radius", [3, 12, 100, 700])
def test_a_disc_of_any_size_needs_few_points(radius):
    mask = cv2.circle(np.zeros((1500, 1600), np.uint8), (800, 720), radius, 1, -1) > 0
    (polygon,) = outline(encode_rle(mask))
    assert len(polygon) <= 32 and iou(filled([polygon], mask.shape), mask) > 0.96


@pytest.mark.parametrize("seed", range(10))
def test_parts_and_holes_are_kept_also_in_one_polygon(seed):
    noise = np.random.default_rng(seed).random((6, 8))
    mask = cv2.resize(noise, (160, 120), interpolation=cv2.INTER_CUBIC) > 0.4
    polygons = outline(encode_rle(mask))
    assert iou(filled(polygons, mask.shape), mask) >= 0.97
    assert iou(filled([joined(polygons)], mask.shape), mask) >= 0.96


def test_an_empty_mask_has_no_outline():
    assert outline(encode_rle(np.zeros((4, 4), bool))) == []
