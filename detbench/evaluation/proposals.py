"""The recall of an RPN's proposals, as Detectron defined it.

Proposals are matched to objects by overlap. COCO's AR matches them in order of score instead.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detbench.data.annotations.table import Annotations, Category
from detbench.data.annotations.values import canonical_id
from detbench.evaluation.detection import InstancesByImage
from detbench.evaluation.scoring import MISSING, Metrics

# COCO's ranges of area, by the suffix that each gives to a metric's name.
_AREA_RANGES = {"": (0, math.inf), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, math.inf)}
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_PROPOSAL_LIMITS = (100, 1000)


def one_class(truth: Annotations) -> Annotations:
    """Merge all classes into one, "object", since proposals have no class.

    It takes the first category's id, which the results then carry.
    """
    category_id = truth.categories[0].id
    return replace(
        truth,
        categories=[Category(category_id, "object")],
        class_of_id={canonical_id(category_id): 0},
        classes=np.zeros_like(truth.classes),
    )


def proposal_recall(truth: Annotations, proposals: InstancesByImage) -> Metrics:
    """Return the average recall of each image's best 100 and 1,000 proposals, by object size."""
    box_areas = truth.boxes[:, 2:].prod(axis=1)
    areas = np.where(np.isnan(truth.areas), box_areas, truth.areas)
    metrics = {}
    for limit in _PROPOSAL_LIMITS:
        for suffix, (min_area, max_area) in _AREA_RANGES.items():
            counted = ~truth.crowd & (areas >= min_area) & (areas <= max_area)
            metrics[f"AR{suffix}@{limit}"] = _average_recall(truth, proposals, counted, limit)
    return metrics


def _average_recall(
    truth: Annotations, proposals: InstancesByImage, counted: NDArray[np.bool_], limit: int
) -> float:
    """Return the recall of the objects that `counted` marks, averaged over the IoU thresholds."""
    if not counted.any():
        return MISSING
    overlaps: list[float] = []
    for image in range(len(truth.image_ids)):
        objects = truth.objects(image)
        object_boxes = truth.boxes[objects[counted[objects]]]
        proposal_boxes = [proposal.bbox for proposal in proposals[image][:limit]]
        if proposal_boxes and len(object_boxes) > 0:
            is_crowd = [0] * len(object_boxes)
            iou = coco_mask.iou(proposal_boxes, object_boxes, is_crowd)
            overlaps += _match_greedily(np.array(iou))
    is_recalled = np.array(overlaps)[:, None] >= _IOU_THRESHOLDS
    return float(is_recalled.mean(axis=1).sum() / counted.sum())


def _match_greedily(iou: NDArray[np.float64]) -> list[float]:
    """Repeatedly pair the proposal and the object that overlap most, and return the pairs' IoUs.

    `iou` is [proposals, objects], and is overwritten.
    """
    overlaps = []
    for _ in range(min(iou.shape)):
        row, column = np.unravel_index(iou.argmax(), iou.shape)
        overlaps.append(iou[row, column])
        iou[row, :] = -1
        iou[:, column] = -1
    return overlaps
