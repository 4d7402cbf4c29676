"""COCO's AP and AR, computed by hotcoco."""

from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

from detbench.console import log
from detbench.data.annotations.keypoints import COCO_KEYPOINTS
from detbench.data.annotations.table import Annotations
from detbench.errors import InputError
from detbench.evaluation.normalize import (
    Result,
    fill_image_sizes,
    normalize_results,
    normalize_truth,
)

Metrics = dict[str, Any]
MISSING = -1.0  # COCO's figure where there is no ground truth to score against

# Indices into the axes of COCO's tables.
IOU_50 = 0
IOU_75 = 5
ALL_AREAS = 0
_AREA_INDICES = {"s": 1, "m": 2, "l": 3}
_KEYPOINT_AREA_INDICES = {"m": 1, "l": 2}

_KEYPOINT_LIMIT = 20  # COCO's, on the detections that count
_DEFAULT_SIGMA = 0.05  # in OKS, for each keypoint of a skeleton other than COCO's
_LABEL_NAMES = {"segm": "masks", "keypoints": "keypoints"}


class Scoring:
    """Matches COCO results with the ground truth, and holds their precision and recall.

    Args:
        iou_type: "bbox", "segm" or "keypoints".
        limit: how many detections count, per image and class. Keypoints count 20, as in COCO.
        sigmas: each keypoint's spread in OKS.
        tiles: the most tiles that an image was detected in. Both limits hold for each tile.
        trust_masks: take the results' masks for valid RLEs, as those that we encode are.

    Attributes:
        detections: the results, with images and classes numbered from 1.
        precision: [IoU threshold, recall step, class, area range, detection limit].
        recall: [IoU threshold, class, area range, detection limit].
    """

    def __init__(
        self,
        truth: Annotations,
        results: list[Result],
        iou_type: str,
        limit: int,
        sigmas: Sequence[float] = (),
        *,
        tiles: int = 1,
        trust_masks: bool = False,
    ) -> None:
        if not can_score(truth, iou_type):
            raise InputError(
                f"{truth.path} has no {_LABEL_NAMES[iou_type]} to score against. "
                "Use --iou-type bbox."
            )
        if iou_type == "segm":
            truth = fill_image_sizes(truth, results)
        self.truth = truth
        self.iou_type = iou_type
        self._detection_limits = [1, 10, limit * tiles]
        if iou_type == "keypoints":
            self._detection_limits = [_KEYPOINT_LIMIT * tiles]

        coco_truth = hotcoco.COCO(normalize_truth(truth, iou_type))
        self.detections = normalize_results(truth, results, iou_type, trust_masks=trust_masks)
        if not self.detections:
            log.warning(
                "There are no detections, so AP is 0. That is usual early in training; otherwise, "
                "check the weights and MODEL.ROI_HEADS.SCORE_THRESH."
            )
        coco_results = coco_truth.loadRes(self.detections)
        self.evaluator: Any = hotcoco.COCOeval(coco_truth, coco_results, iou_type)
        self._set_parameters(sigmas)
        self.evaluator.evaluate()
        self.evaluator.accumulate()
        tables: Any = self.evaluator.eval
        self.precision = np.asarray(tables["precision"])
        self.recall = np.asarray(tables["recall"])

    def _set_parameters(self, sigmas: Sequence[float]) -> None:
        keypoint_count = len(self.truth.keypoint_names)
        self.evaluator.params.maxDets = self._detection_limits
        if self.iou_type != "keypoints":
            return
        if sigmas:
            self.evaluator.params.kpt_oks_sigmas = list(sigmas)
        elif keypoint_count != len(COCO_KEYPOINTS):
            self.evaluator.params.kpt_oks_sigmas = [_DEFAULT_SIGMA] * keypoint_count

    def metrics(self) -> Metrics:
        """Return COCO's summary figures from 0 to 1, and each class's AP under "per_class"."""
        is_keypoints = self.iou_type == "keypoints"
        area_indices = _KEYPOINT_AREA_INDICES if is_keypoints else _AREA_INDICES
        # Both at the highest detection limit.
        precision = self.precision[..., -1]
        recall = self.recall[..., -1]

        metrics: Metrics = {
            "AP": _mean(precision[..., ALL_AREAS]),
            "AP50": _mean(precision[IOU_50, ..., ALL_AREAS]),
            "AP75": _mean(precision[IOU_75, ..., ALL_AREAS]),
        }
        for suffix, area in area_indices.items():
            metrics[f"AP{suffix}"] = _mean(precision[..., area])

        if is_keypoints:
            metrics["AR"] = _mean(recall[..., ALL_AREAS])
            metrics["AR50"] = _mean(recall[IOU_50, :, ALL_AREAS])
            metrics["AR75"] = _mean(recall[IOU_75, :, ALL_AREAS])
        else:
            for index, limit in enumerate(self._detection_limits):
                metrics[f"AR{limit}"] = _mean(self.recall[..., ALL_AREAS, index])
        for suffix, area in area_indices.items():
            metrics[f"AR{suffix}"] = _mean(recall[..., area])

        metrics["per_class"] = {
            name: _mean(precision[:, :, index, ALL_AREAS])
            for index, name in enumerate(self.truth.names)
        }
        return metrics


def can_score(truth: Annotations, iou_type: str) -> bool:
    """Return whether the ground truth has the kind of labels that an IoU type needs."""
    if iou_type == "segm":
        return bool(truth.masks.present().any())
    if iou_type == "keypoints":
        return bool(truth.keypoints.any())
    return True


def _mean(values: NDArray[np.float64]) -> float:
    """Average the entries that have ground truth."""
    scored = values[values > MISSING]
    return float(scored.mean()) if scored.size else MISSING
