"""The recall of an RPN's proposals, as Detectron defined it. COCO's AR matches by score instead."""

import math
from dataclasses import replace

import numpy as np
from pycocotools import mask as coco_mask

from detbench.data.annotations.table import Annotations, Category
from detbench.data.annotations.values import canonical_id
from detbench.evaluation.scoring import MISSING, Metrics

_AREAS = {"": (0, math.inf), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, math.inf)}
_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def one_class(truth: Annotations) -> Annotations:
    """Proposals are for objects of any class. In results they have the first one's id."""
    first = truth.categories[0].id
    classes = np.zeros_like(truth.classes)
    categories, class_of_id = [Category(first, "object")], {canonical_id(first): 0}
    return replace(truth, categories=categories, class_of_id=class_of_id, classes=classes)


def proposal_recall(truth: Annotations, proposals: list[list[list[float]]]) -> Metrics:
    """Take each image's xywh proposals, best first."""
    areas = np.where(np.isnan(truth.areas), truth.boxes[:, 2:].prod(1), truth.areas)
    metrics = {}
    for limit in (100, 1000):
        for size, (low, high) in _AREAS.items():
            counted, overlaps = ~truth.crowd & (areas >= low) & (areas <= high), list[float]()
            for image, boxes in enumerate(proposals):
                objects = truth.boxes[truth.objects(image)[counted[truth.objects(image)]]]
                if boxes and len(objects):
                    iou = coco_mask.iou(boxes[:limit], objects, [0] * len(objects))
                    overlaps += _pair_off(np.array(iou))
            found = (np.array(overlaps)[:, None] >= _THRESHOLDS).mean(1).sum()
            metrics[f"AR{size}@{limit}"] = float(
                found / counted.sum() if counted.any() else MISSING
            )
    return metrics


def _pair_off(iou: np.ndarray) -> list[float]:
    """Pair the proposal and the object that overlap most, again and again."""
    overlaps = []
    for _ in range(min(iou.shape)):
        row, column = np.unravel_index(iou.argmax(), iou.shape)
        overlaps.append(iou[row, column])
        iou[row] = iou[:, column] = -1
    return overlaps
