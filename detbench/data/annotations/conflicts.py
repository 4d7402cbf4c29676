"""Finds objects that are labelled twice, under one class or two."""

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detbench.data.annotations.table import Annotations

_MIN_IOU = 0.9
_ROWS_AT_ONCE = 500  # of an image's matrix of overlaps


def repeated_objects(annotations: Annotations) -> NDArray[np.bool_]:
    """Tell which objects have the image, the class and the box of an earlier one."""
    columns = np.vstack([annotations.boxes.T, annotations.classes, annotations.image_of_object])
    order = np.lexsort(columns)
    is_repeat = np.zeros(len(order), bool)
    is_repeat[order[1:]] = (np.diff(columns[:, order]) == 0).all(axis=0)
    return is_repeat


def under_two_classes(annotations: Annotations) -> NDArray[np.bool_]:
    """Tell which objects coincide with one of another class, in their boxes and in any masks."""
    conflicts = np.zeros(len(annotations.boxes), bool)
    for image in np.flatnonzero(annotations.objects_per_image > 1).tolist():
        objects = annotations.objects(image)
        objects = objects[~annotations.crowd[objects]]
        for first, second in _coinciding_boxes(annotations, objects):
            if not conflicts[first] and _masks_agree(annotations, first, second, image):
                conflicts[first] = True
    return conflicts


def _coinciding_boxes(annotations: Annotations, objects: NDArray[np.int64]) -> list[list[int]]:
    """Pair each object with the one of another class that it overlaps most, if that is enough."""
    boxes = annotations.boxes[objects]
    classes = annotations.classes[objects]
    pairs = []
    for start in range(0, len(objects), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        ious = coco_mask.iou(boxes[rows], boxes, [0] * len(boxes))
        ious = ious * (classes[rows, None] != classes)
        nearest = np.column_stack([objects[rows], objects[ious.argmax(axis=1)]])
        pairs += nearest[ious.max(axis=1) >= _MIN_IOU].tolist()
    return pairs


def _masks_agree(annotations: Annotations, first: int, second: int, image: int) -> bool:
    """A frame and the picture in it have one box, but different masks."""
    size = annotations.size(image)
    if not all(size):
        return True
    masks = [annotations.masks.to_rle(index, size) for index in (first, second)]
    return None in masks or coco_mask.iou(masks[:1], masks[1:], [0])[0][0] >= _MIN_IOU
