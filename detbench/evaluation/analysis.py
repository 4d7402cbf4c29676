"""What lies behind AP: PR curves, the best score threshold, confusions and the worst images.

All but the PR curves are computed from boxes, matched at an IoU of 0.5.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detbench.data.annotations.table import Annotations
from detbench.evaluation.scoring import ALL_AREAS, IOU_50, IOU_75, Scoring

_MATCH_IOU = 0.5
_THRESHOLD_STEPS = 100
MAX_WORST_IMAGES = 6
_NO_CLASS = -1  # the true class of a false detection, and the detected class of a missed object


class _Detection(NamedTuple):
    """A scored box. Images, classes and objects are indices into the annotations."""

    image: int
    class_index: int
    score: float
    bbox: list[float]
    matched_object: int | None


class _Errors(NamedTuple):
    confusion: Counter[tuple[int, int]]  # by true class and detected class
    missed: Counter[int]  # objects, by image
    false: Counter[int]  # detections, by image


def analyse(scorings: dict[str, Scoring]) -> dict[str, Any]:
    """Return the content of `analysis.json`."""
    truth = scorings["bbox"].truth
    detections, objects = _match_boxes(scorings["bbox"])
    by_threshold = _sweep_thresholds(detections, object_count=len(objects))
    best = _best_f1(by_threshold)
    kept = [detection for detection in detections if detection.score >= best["threshold"]]
    errors = _count_errors(truth, kept, objects)
    return {
        "classes": truth.names,
        "objects": np.bincount(truth.classes[~truth.crowd], minlength=len(truth.names)).tolist(),
        "pr_curves": {iou_type: _pr_curves(scoring) for iou_type, scoring in scorings.items()},
        "by_threshold": by_threshold,
        "best_f1": best,
        "confusion": [
            [true_class, detected_class, count]
            for (true_class, detected_class), count in sorted(errors.confusion.items())
        ],
        "worst_images": _worst_images(truth, errors),
    }


def _match_boxes(scoring: Scoring) -> tuple[list[_Detection], list[int]]:
    """Return the detections that count, best first, and the indices of the objects that count.

    COCO ignores the others, such as crowds and the detections on them.
    """
    # The evaluator numbers detections, objects, images and classes from 1.
    diagnostics = scoring.evaluator.image_diagnostics(iou_thr=_MATCH_IOU)
    detections = []
    for number in sorted(diagnostics["dt_status"]):
        result = scoring.detections[number - 1]
        object_number = diagnostics["dt_match"].get(number)
        detection = _Detection(
            image=result["image_id"] - 1,
            class_index=result["category_id"] - 1,
            score=result["score"],
            bbox=result["bbox"],
            matched_object=None if object_number is None else object_number - 1,
        )
        detections.append(detection)
    detections.sort(key=lambda detection: -detection.score)
    objects = sorted(number - 1 for number in diagnostics["gt_status"])
    return detections, objects


def _sweep_thresholds(detections: list[_Detection], *, object_count: int) -> list[dict[str, float]]:
    """Return precision, recall and F1 at the score thresholds 0, 0.01, ..., 0.99."""
    scores = np.array([detection.score for detection in detections])
    is_hit = np.array([detection.matched_object is not None for detection in detections], bool)
    points = []
    for step in range(_THRESHOLD_STEPS):
        threshold = step / _THRESHOLD_STEPS
        kept = int((scores >= threshold).sum())
        hits = int(is_hit[:kept].sum())
        point = {
            "threshold": threshold,
            "precision": hits / kept if kept else 1.0,
            "recall": hits / max(object_count, 1),
            "f1": 2 * hits / max(kept + object_count, 1),
        }
        points.append(point)
    return points


def _best_f1(points: list[dict[str, float]]) -> dict[str, float]:
    """Return the point with the highest F1. Of several, it is the middle one."""
    max_f1 = max(point["f1"] for point in points)
    ties = [point for point in points if point["f1"] == max_f1]
    return ties[len(ties) // 2]


def _count_errors(truth: Annotations, detections: list[_Detection], objects: list[int]) -> _Errors:
    """Count the confusions between classes, and each image's missed objects and false detections.

    A false detection on a missed object is one confusion, but two errors of its image.
    """
    matched = {detection.matched_object for detection in detections}
    image_of_object = truth.image_of_object.tolist()
    unmatched_by_image: dict[int, list[int]] = defaultdict(list)
    for index in objects:
        if index not in matched:
            unmatched_by_image[image_of_object[index]].append(index)
    missed = Counter({image: len(unmatched) for image, unmatched in unmatched_by_image.items()})

    confusion: Counter[tuple[int, int]] = Counter()
    false: Counter[int] = Counter()
    for detection in detections:
        if detection.matched_object is None:
            false[detection.image] += 1
            true_class = _claim_object(truth, detection.bbox, unmatched_by_image[detection.image])
        else:
            true_class = detection.class_index
        confusion[true_class, detection.class_index] += 1
    for unclaimed in unmatched_by_image.values():
        for index in unclaimed:
            confusion[int(truth.classes[index]), _NO_CLASS] += 1
    return _Errors(confusion, missed, false)


def _claim_object(truth: Annotations, bbox: list[float], candidates: list[int]) -> int:
    """Remove from `candidates` the object that a box overlaps most, and return its class.

    If none overlaps enough, the class is `_NO_CLASS`.
    """
    if not candidates:
        return _NO_CLASS
    is_crowd = [0] * len(candidates)
    iou = coco_mask.iou([bbox], truth.boxes[candidates], is_crowd)
    if np.max(iou) >= _MATCH_IOU:
        claimed = candidates.pop(int(np.argmax(iou)))
        return int(truth.classes[claimed])
    return _NO_CLASS


def _worst_images(truth: Annotations, errors: _Errors) -> list[dict[str, Any]]:
    """Describe the images with the most errors, worst first."""
    totals = errors.missed + errors.false
    ranked = sorted(totals, key=lambda image: (-totals[image], image))
    return [
        {
            "image_id": truth.image_ids[image],
            "file_name": truth.file_names[image],
            "missed": errors.missed[image],
            "false": errors.false[image],
        }
        for image in ranked[:MAX_WORST_IMAGES]
    ]


def _pr_curves(scoring: Scoring) -> dict[str, Any]:
    """Return precision at the recalls 0, 0.01, ..., 1, as COCO interpolates it.

    There are two means over the classes, and each class's own curve at an IoU of 0.5.
    """
    precision = scoring.precision[..., ALL_AREAS, -1].round(4)  # [IoU, recall, class]
    scored_classes = np.flatnonzero(precision[IOU_50, 0] >= 0)  # those with ground truth
    means = precision[:, :, scored_classes].sum(axis=2) / max(len(scored_classes), 1)
    names = scoring.truth.names
    return {
        "IoU 0.5": means[IOU_50].tolist(),
        "IoU 0.75": means[IOU_75].tolist(),
        "per_class": {names[i]: precision[IOU_50, :, i].tolist() for i in scored_classes},
    }
