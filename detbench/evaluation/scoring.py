"""COCO's AP and AR, computed by hotcoco on a normalised copy of both files.

The copy numbers images, classes and objects from 1, and has every field. That removes the inputs
on which evaluators crash or disagree: id 0, repeated or textual ids, no area, no `info`.
"""

from typing import Any

import hotcoco
import numpy as np
from pycocotools import mask as coco_mask

from detbench.console import log
from detbench.data import rle
from detbench.data.coco import Annotations, as_box, as_number, canonical_id
from detbench.errors import InputError

Metrics = dict[str, Any]
Result = dict[str, Any]
MISSING = -1.0  # COCO's figure where there is no ground truth to score against


def score(truth: Annotations, results: list[Result], iou_type: str, *, limit: int = 100) -> Metrics:
    """Score COCO results as "bbox" or "segm", counting `limit` detections per image and class."""
    detections = _detections(truth, results, iou_type)
    if not detections:
        log.warning(
            "There are no detections, so AP is 0. That is usual early in training; otherwise, "
            "check the weights and MODEL.ROI_HEADS.SCORE_THRESH."
        )
    ground = hotcoco.COCO(_ground_truth(truth, iou_type))
    evaluator: Any = hotcoco.COCOeval(ground, ground.loadRes(detections), iou_type)
    evaluator.params.maxDets = [1, 10, limit]
    evaluator.evaluate()
    evaluator.accumulate()
    # [IoU threshold, (recall step,) class, size range, detection limit]
    precision, recall = (np.asarray(evaluator.eval[name]) for name in ("precision", "recall"))
    by_size = list(enumerate("sml", 1))
    return {
        "AP": _mean(precision[..., 0, -1]),
        "AP50": _mean(precision[0, ..., 0, -1]),
        "AP75": _mean(precision[5, ..., 0, -1]),
        **{f"AP{name}": _mean(precision[..., size, -1]) for size, name in by_size},
        **{f"AR{most}": _mean(recall[..., 0, i]) for i, most in enumerate((1, 10, limit))},
        **{f"AR{name}": _mean(recall[..., size, -1]) for size, name in by_size},
        "per_class": {name: _mean(precision[:, :, i, 0, -1]) for i, name in enumerate(truth.names)},
    }


def _mean(values: Any) -> float:
    scored = values[values > MISSING]
    return float(scored.mean()) if scored.size else MISSING


def _ground_truth(truth: Annotations, iou_type: str) -> dict[str, Any]:
    has_mask, objects = truth.masks.present(), []
    if iou_type == "segm" and not has_mask.any():
        raise InputError(f"{truth.path} has no masks to score against. Use --iou-type bbox.")
    for index, image in enumerate(truth.image_of_object.tolist()):
        x, y, width, height = box = truth.boxes[index].tolist()
        record = {
            "id": index + 1,
            "image_id": image + 1,
            "category_id": int(truth.classes[index]) + 1,
        }
        record |= {
            "bbox": box,
            "iscrowd": int(truth.crowd[index]),
            "area": _area(truth, index, image, has_mask[index]),
        }
        if iou_type == "segm" and has_mask[index]:
            record["segmentation"] = truth.masks.to_coco(index, truth.size(image))
        elif iou_type == "segm":  # Without a mask, an object can be neither found nor missed.
            outline = [x, y, x + width, y, x + width, y + height, x, y + height]
            record |= {"segmentation": [outline], "iscrowd": 1}
        objects.append(record)
    return {
        "info": {},
        "images": [
            {"id": i, "height": height, "width": width, "file_name": ""}
            for i, (height, width) in enumerate(truth.sizes.tolist(), 1)
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(truth.names, 1)],
        "annotations": objects,
    }


def _area(truth: Annotations, index: int, image: int, has_mask: bool) -> float:
    size = truth.size(image)
    if truth.areas[index] >= 0:
        return float(truth.areas[index])
    if has_mask and all(size):
        return float(coco_mask.area(_as_rle(truth.masks.to_coco(index, size), size)))
    return float(truth.boxes[index, 2:].clip(min=0).prod())


def _as_rle(segmentation: Any, size: tuple[int, int]) -> Any:
    if isinstance(segmentation, dict):
        runs, own_size = rle.parse_runs(segmentation)
        if own_size != size:
            raise ValueError(f"is {own_size[1]}x{own_size[0]}, but its image {size[1]}x{size[0]}")
        return rle.compress(runs, size)
    try:
        polygons = [[float(x) for x in polygon] for polygon in segmentation if len(polygon) >= 6]
    except (TypeError, ValueError):
        polygons = []
    if not polygons or not all(np.isfinite(polygon).all() for polygon in polygons):
        raise ValueError("is missing, or neither an RLE nor polygons")
    merged: Any = coco_mask.merge(coco_mask.frPyObjects(polygons, *size))
    return {"size": list(size), "counts": merged["counts"].decode()}


def _detections(truth: Annotations, results: list[Result], iou_type: str) -> list[Result]:
    """Keep only what is scored: beside a mask, a bbox would stand in for its area."""
    if iou_type == "segm" and not truth.sizes.all():
        raise InputError(
            f"Masks cannot be scored: images in {truth.path} lack a width and height. Add them."
        )
    numbers = {
        "image_id": {canonical_id(x): i for i, x in enumerate(truth.image_ids, 1)},
        "category_id": {canonical_id(x.id): i for i, x in enumerate(truth.categories, 1)},
    }
    detections = []
    for place, result in enumerate(results):
        if not isinstance(result, dict) or not np.isfinite(as_number(result.get("score"))):
            raise InputError(
                f"Result {place} has no score. Each needs image_id, category_id and score."
            )
        detection: Result = {"score": as_number(result["score"])}
        for field, known in numbers.items():
            if (number := known.get(canonical_id(result.get(field)))) is None:
                raise InputError(
                    f"Result {place} has the {field} {result.get(field)!r}, which {truth.path} "
                    "does not list. Score results against the file whose ids they use."
                )
            detection[field] = number
        if iou_type == "segm":
            try:
                size = truth.size(detection["image_id"] - 1)
                detection["segmentation"] = _as_rle(result.get("segmentation"), size)
            except ValueError as error:
                raise InputError(
                    f"The segmentation of result {place} {error}. Repair it, or score boxes."
                ) from None
        elif (box := as_box(result.get("bbox"))) is not None:
            detection["bbox"] = box
        else:
            raise InputError(
                f"Result {place} has no bbox of four numbers. For masks, use --iou-type segm."
            )
        detections.append(detection)
    return detections
