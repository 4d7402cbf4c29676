"""Scores a COCO results file against an annotation file, with no model and no images."""

from collections import Counter
from pathlib import Path

from detbench.console import log
from detbench.data.annotations.box_checks import check_boxes, check_crowds
from detbench.data.annotations.table import Annotations
from detbench.data.sources.catalog import Location, locate
from detbench.data.sources.read import read_annotations
from detbench.data.sources.splits import find_splits, for_testing
from detbench.errors import InputError
from detbench.evaluation.predictions import as_coco_results, is_predictions
from detbench.evaluation.scoring import Metrics, Result, Scoring, can_score
from detbench.files import read_json

_FIELD_OF_IOU_TYPE = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


def score_results_file(
    truth_file: Path,
    results_file: Path,
    *,
    iou_types: list[str] | None,
    max_detections: int,
    crowds_as_objects: bool,
    sigmas: tuple[float, ...] = (),
) -> dict[str, Metrics]:
    """Return the metrics of each IoU type. By default, these are all that both files have."""
    truth = _read_truth(truth_file)
    results = read_json(results_file, "results file")
    if not isinstance(results, list) or not all(isinstance(row, dict) for row in results):
        raise InputError(
            f"{results_file} is not a COCO results file, which is a list of detections. "
            "The ground truth comes first, and the results second."
        )
    is_from_predict = is_predictions(results)
    if is_from_predict:
        results = as_coco_results(results, truth, results_file)
    if sigmas and len(sigmas) != len(truth.keypoint_names):
        raise InputError(
            f"TEST.KEYPOINT_SIGMAS is for {len(sigmas)} keypoints, but {truth_file} has "
            f"{len(truth.keypoint_names)}. Give one for each."
        )
    check_boxes(truth)
    check_crowds(truth, as_objects=crowds_as_objects)
    truth.log_problems()
    _warn_of_uncounted(results, max_detections)
    metrics = {}
    for iou_type in iou_types or _default_iou_types(truth, results):
        rows = results
        if is_from_predict and iou_type == "keypoints":  # As in a test, they give their own area.
            rows = [
                {key: row[key] for key in row.keys() - {"bbox", "segmentation"}} for row in rows
            ]
        metrics[iou_type] = Scoring(truth, rows, iou_type, max_detections, sigmas).metrics()
    return metrics


def _read_truth(path: Path) -> Annotations:
    """Of an export with splits, read the one that `detbench test` scores."""
    first, *others = for_testing(
        find_splits(locate(str(path)) if "::" in str(path) else Location.of(path))
    )
    if others:
        raise InputError(f"{path} holds several data sets, such as {first.file}. Name one of them.")
    truth = read_annotations(first)
    if first.translate and not truth.sizes.all():
        raise InputError(
            f"The labels in {path} do not give the images' sizes, and some images are absent. Put "
            "them beside the labels."
        )
    return truth


def _warn_of_uncounted(results: list[Result], max_detections: int) -> None:
    """Warn if an image has more detections than count, as one that was detected in tiles may."""
    counts = Counter((str(row.get("image_id")), str(row.get("category_id"))) for row in results)
    most = max(counts.values(), default=0)
    if most > max_detections:
        log.warning(
            f"An image has {most} detections of one class, but only its best {max_detections} "
            f"count. To count them all, add --max-detections {most}."
        )


def _default_iou_types(truth: Annotations, results: list[Result]) -> list[str]:
    """If the files have no type in common, return one whose scoring will explain what is amiss."""
    first = results[0] if results else {}
    in_results = [iou_type for iou_type, field in _FIELD_OF_IOU_TYPE.items() if first.get(field)]
    in_both = [iou_type for iou_type in in_results if can_score(truth, iou_type)]
    return in_both or in_results or ["bbox"]
