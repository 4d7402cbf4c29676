"""COCO's AP and AR, computed by hotcoco on a normalised copy of both files.

The copy numbers images, classes and objects from 1, and has every field. That removes the inputs
on which evaluators crash or disagree: id 0, repeated or textual ids, no area, no `info`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import hotcoco
import numpy as np

from detbench.console import log
from detbench.data import rle
from detbench.data.annotations.keypoints import COCO_KEYPOINTS
from detbench.data.annotations.table import Annotations
from detbench.data.annotations.values import as_box, as_number, canonical_id
from detbench.data.limits import MAX_COORDINATE
from detbench.errors import InputError

Metrics = dict[str, Any]
Result = dict[str, Any]
MISSING = -1.0  # COCO's figure where there is no ground truth to score against
_NOUNS = {"segm": "masks", "keypoints": "keypoints"}


class Scoring:
    """Matches COCO results as "bbox", "segm" or "keypoints".

    The first two count `limit` detections per image and class. Keypoints count 20, as COCO does,
    and `sigmas` are their spreads in OKS. Our `own` masks need no checking.
    """

    def __init__(
        self,
        truth: Annotations,
        results: list[Result],
        iou_type: str,
        limit: int,
        sigmas: Sequence[float] = (),
        own: bool = False,
    ) -> None:
        truth = _with_sizes(truth, results) if iou_type == "segm" else truth
        self.truth, self.limit, self.iou_type = truth, limit, iou_type
        ground = hotcoco.COCO(_ground_truth(truth, iou_type))
        self.detections = _detections(truth, results, iou_type, own)
        if not self.detections:
            log.warning(
                "There are no detections, so AP is 0. That is usual early in training; otherwise, "
                "check the weights and MODEL.ROI_HEADS.SCORE_THRESH."
            )
        self.evaluator: Any = hotcoco.COCOeval(ground, ground.loadRes(self.detections), iou_type)
        if iou_type != "keypoints":
            self.evaluator.params.maxDets = [1, 10, limit]
        elif sigmas or len(truth.keypoint_names) != len(COCO_KEYPOINTS):
            uniform = [0.05] * len(truth.keypoint_names)
            self.evaluator.params.kpt_oks_sigmas = list(sigmas) or uniform
        self.evaluator.evaluate()
        self.evaluator.accumulate()
        # [IoU threshold, (recall step,) class, size range, detection limit]
        tables: Any = self.evaluator.eval
        self.precision, self.recall = np.asarray(tables["precision"]), np.asarray(tables["recall"])

    def metrics(self) -> Metrics:
        precision, recall = self.precision[..., -1], self.recall
        poses = self.iou_type == "keypoints"
        by_size, names = list(enumerate("ml" if poses else "sml", 1)), self.truth.names
        if poses:
            recalls = {"AR": recall[..., 0, 0], "AR50": recall[0, :, 0], "AR75": recall[5, :, 0]}
        else:
            recalls = {f"AR{x}": recall[..., 0, i] for i, x in enumerate((1, 10, self.limit))}
        return {
            "AP": _mean(precision[..., 0]),
            "AP50": _mean(precision[0, ..., 0]),
            "AP75": _mean(precision[5, ..., 0]),
            **{f"AP{name}": _mean(precision[..., size]) for size, name in by_size},
            **{name: _mean(values) for name, values in recalls.items()},
            **{f"AR{name}": _mean(recall[..., size, -1]) for size, name in by_size},
            "per_class": {name: _mean(precision[:, :, i, 0]) for i, name in enumerate(names)},
        }


def can_score(truth: Annotations, iou_type: str) -> bool:
    labels = {"segm": truth.masks.present(), "keypoints": truth.keypoints}
    return iou_type not in labels or bool(labels[iou_type].any())


def _mean(values: Any) -> float:
    scored = values[values > MISSING]
    return float(scored.mean()) if scored.size else MISSING


def _with_sizes(truth: Annotations, results: list[Result]) -> Annotations:
    """An RLE tells its image's size. Where there is none, any size that holds the polygons does."""
    if truth.sizes.all():
        return truth
    place = {canonical_id(x): i for i, x in enumerate(truth.image_ids)}
    masks = [(place.get(canonical_id(x.get("image_id"))), x.get("segmentation")) for x in results]
    masks += [(x, truth.masks.to_coco(i, (0, 0))) for i, x in enumerate(truth.image_of_object)]
    sizes = np.full_like(truth.sizes, 2**14)
    for image, mask in masks:
        with suppress(ValueError):
            if image is not None and isinstance(mask, dict):
                sizes[image] = rle.parse_runs(mask)[1]
    return replace(truth, sizes=np.where(truth.sizes > 0, truth.sizes, sizes))


def _ground_truth(truth: Annotations, iou_type: str) -> dict[str, Any]:
    has_mask, objects = truth.masks.present(), []
    if not can_score(truth, iou_type):
        raise InputError(
            f"{truth.path} has no {_NOUNS[iou_type]} to score against. Use --iou-type bbox."
        )
    for index, image in enumerate(truth.image_of_object.tolist()):
        x, y, width, height = box = truth.boxes[index].tolist()
        record: Result = {"id": index + 1, "image_id": image + 1, "bbox": box}
        record["category_id"] = int(truth.classes[index]) + 1
        record["iscrowd"] = int(truth.crowd[index])
        record["area"] = _area(truth, index, image, has_mask[index])
        if iou_type == "segm" and has_mask[index]:
            record["segmentation"] = truth.masks.to_coco(index, truth.size(image))
        elif iou_type == "segm":  # Without a mask, an object can be neither found nor missed.
            outline = [x, y, x + width, y, x + width, y + height, x, y + height]
            record |= {"segmentation": [outline], "iscrowd": 1}
        elif iou_type == "keypoints":
            points = truth.keypoints[index]
            record["keypoints"] = points.ravel().tolist()
            record["num_keypoints"] = int((points[:, 2] > 0).sum())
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
    return truth.masks.area(index, size) if has_mask else truth.boxes[index, 2:].clip(min=0).prod()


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
    if not polygons or not all((np.abs(x) < MAX_COORDINATE).all() for x in polygons):
        raise ValueError("is missing, or neither an RLE nor polygons")
    return rle.rasterise(polygons, size)


def _detections(
    truth: Annotations, results: list[Result], iou_type: str, own: bool
) -> list[Result]:
    """Keep only what is scored: beside a mask, a bbox would stand in for its area."""
    numbers = {
        "image_id": {canonical_id(x): i for i, x in enumerate(truth.image_ids, 1)},
        "category_id": {key: index + 1 for key, index in truth.class_of_id.items()},
    }
    detections = []
    for place, result in enumerate(results):
        if not np.isfinite(as_number(result.get("score"))):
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
                mask = result.get("segmentation")
                detection["segmentation"] = mask if own else _as_rle(mask, size)
            except ValueError as error:
                raise InputError(
                    f"The segmentation of result {place} {error}. Repair it, or score boxes."
                ) from None
        elif (box := as_box(result.get("bbox"))) is not None:
            detection["bbox"] = box
        elif iou_type == "bbox":
            raise InputError(
                f"Result {place} has no bbox of four numbers. For masks, use --iou-type segm."
            )
        if iou_type == "keypoints":
            points = result.get("keypoints")
            detection["keypoints"] = list(map(as_number, points if type(points) is list else ()))
            if np.isfinite(detection["keypoints"]).sum() != 3 * len(truth.keypoint_names):
                raise InputError(
                    f"Result {place} does not have the {len(truth.keypoint_names)} keypoints of "
                    f"{truth.path}."
                )
        detections.append(detection)
    return detections
