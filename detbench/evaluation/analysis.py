"""What lies behind AP: PR curves, the best score threshold, confusions and the worst images.

All but the curves go by boxes at an IoU of 0.5.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detbench.evaluation.scoring import Scoring

_WORST_IMAGES = 6


def analyse(scorings: dict[str, Scoring]) -> dict[str, Any]:
    """Return the content of `analysis.json`."""
    boxes = scorings["bbox"]
    truth, matches = boxes.truth, boxes.evaluator.image_diagnostics(iou_thr=0.5)
    # Both count from 1. Detections that COCO ignores, such as those on crowds, have no status.
    judged = sorted(matches["dt_status"], key=lambda i: (-boxes.detections[i - 1]["score"], i))
    scores = np.array([boxes.detections[i - 1]["score"] for i in judged])
    hits = np.cumsum([0, *(i in matches["dt_match"] for i in judged)])

    def at(threshold: float) -> dict[str, float]:
        kept, objects = int((scores >= threshold).sum()), len(matches["gt_status"])
        return {
            "threshold": threshold,
            "precision": hits[kept] / kept if kept else 1.0,
            "recall": hits[kept] / max(objects, 1),
            "f1": 2 * hits[kept] / max(kept + objects, 1),
        }

    curve = [at(step / 100) for step in range(100)]
    ties = [point for point in curve if point["f1"] == max(x["f1"] for x in curve)]
    best = ties[len(ties) // 2]
    shown = judged[: (scores >= best["threshold"]).sum()]
    confusion, missed, false = _confusion(boxes, shown, matches)
    errors = sorted((missed + false).items(), key=lambda x: (-x[1], x[0]))[:_WORST_IMAGES]
    return {
        "classes": truth.names,
        "objects": np.bincount(truth.classes[~truth.crowd], minlength=len(truth.names)).tolist(),
        "pr_curves": {task: _curves(x) for task, x in scorings.items()},
        "by_threshold": curve,
        "best_f1": best,
        "confusion": confusion,
        "worst_images": [
            {"image_id": truth.image_ids[i], "file_name": truth.file_names[i]}
            | {"missed": missed[i], "false": false[i]}
            for i, _ in errors
        ],
    }


def _curves(scoring: Scoring) -> dict[str, Any]:
    """Precision at the recalls 0, 0.01, ..., 1, as COCO interpolates it."""
    table = scoring.precision[..., 0, -1].round(4)
    scored = np.flatnonzero(table[0, 0] >= 0)
    means = table[:, :, scored].sum(2) / max(len(scored), 1)
    per_class = {scoring.truth.names[i]: table[0, :, i].tolist() for i in scored}
    return {"IoU 0.5": means[0].tolist(), "IoU 0.75": means[5].tolist(), "per_class": per_class}


def _confusion(
    scoring: Scoring, kept: list[int], matches: dict[str, Any]
) -> tuple[list[list[int]], Counter[int], Counter[int]]:
    """Return [true class, found class, count] rows, with -1 for none, and each image's errors."""
    truth, cells, false = scoring.truth, Counter[tuple[int, int]](), Counter[int]()
    found = {matches["dt_match"].get(i) for i in kept}
    left, owner = defaultdict(list), truth.image_of_object.tolist()
    for index in sorted(i - 1 for i in matches["gt_status"] if i not in found):
        left[owner[index]].append(index)
    missed = Counter({image: len(objects) for image, objects in left.items()})
    for number in kept:
        detection = scoring.detections[number - 1]
        image, label = detection["image_id"] - 1, detection["category_id"] - 1
        actual = label
        if number not in matches["dt_match"]:
            false[image] += 1
            others, actual = left[image], -1
            iou = coco_mask.iou([detection["bbox"]], truth.boxes[others], [0] * len(others))
            if others and np.max(iou) >= 0.5:
                actual = int(truth.classes[others.pop(int(np.argmax(iou)))])
        cells[actual, label] += 1
    cells.update((int(truth.classes[i]), -1) for objects in left.values() for i in objects)
    return [[*pair, count] for pair, count in sorted(cells.items())], missed, false
