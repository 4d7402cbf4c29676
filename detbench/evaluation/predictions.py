"""Turns the rows of `predictions.json`, which name files and classes, into COCO results."""

from collections import defaultdict
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, TypeVar

from detbench.console import log
from detbench.data.annotations.table import Annotations
from detbench.errors import InputError, some
from detbench.evaluation.scoring import Result

_Key = TypeVar("_Key")
_SCORED_FIELDS = ("score", "bbox", "segmentation", "keypoints")


def is_predictions(rows: list[dict[str, Any]]) -> bool:
    return bool(rows) and all(
        "image_id" not in row and "file" in row and "category_name" in row for row in rows
    )


def as_coco_results(rows: list[dict[str, Any]], truth: Annotations, source: Path) -> list[Result]:
    """Leave out the rows of images and classes that the ground truth lacks, with a warning."""
    if any("frame" in row for row in rows):
        raise InputError(f"{source} has a video's rows. Predict on the labelled images instead.")
    images = _match_images(list(dict.fromkeys(str(row["file"]) for row in rows)), truth, source)
    category_ids = {category.name: category.id for category in truth.categories}
    names = sorted({str(row["category_name"]) for row in rows})
    unknown = [name for name in names if name not in category_ids]
    if unknown == names:
        raise InputError(
            f"{source} has the classes {some(names)}, but {truth.path} has {some(category_ids)}. "
            "Score it against labels with the model's class names."
        )
    if unknown:
        log.warning(f"{truth.path} lacks these classes, so they are not scored: {some(unknown)}.")
    return [
        {
            "image_id": truth.image_ids[images[str(row["file"])]],
            "category_id": category_ids[str(row["category_name"])],
            **{field: row[field] for field in _SCORED_FIELDS if row.get(field) is not None},
        }
        for row in rows
        if str(row["file"]) in images and str(row["category_name"]) in category_ids
    ]


def _match_images(files: list[str], truth: Annotations, source: Path) -> dict[str, int]:
    """Pair each file with the labelled image whose path ends most like its own."""
    by_name = defaultdict(list)
    for image, name in enumerate(truth.file_names):
        by_name[_from_the_end(name)[0]].append(image)

    files_of_image = defaultdict(list)
    for file in files:
        candidates = by_name[_from_the_end(file)[0]]
        shared = {image: _shared_parts(file, truth.file_names[image]) for image in candidates}
        closest = _highest(shared)
        if len(closest) > 1:
            raise InputError(
                f"{file} in {source} could be any of {some(truth.file_names[x] for x in closest)}. "
                "Predict on the data set's own folders."
            )
        for image in closest:
            files_of_image[image].append(file)

    images = {}
    for image, rivals in files_of_image.items():
        name = truth.file_names[image]
        closest_files = _highest({file: _shared_parts(file, name) for file in rivals})
        if len(closest_files) > 1:
            raise InputError(
                f"{name} in {truth.path} could be any of {some(closest_files)}. Predict on the "
                "folder of its images alone."
            )
        images[closest_files[0]] = image
    if not images:
        raise InputError(
            f"{source} is about other images than {truth.path}: it has {some(files, 2)}, and the "
            f"labels have {some(truth.file_names, 2)}."
        )
    if others := [file for file in files if file not in images]:
        log.warning(f"{len(others)} images have no labels, and are not scored: {some(others)}.")
    return images


def _from_the_end(path: str) -> list[str]:
    return path.replace("\\", "/").split("/")[::-1]


def _shared_parts(first: str, second: str) -> int:
    """Count the names that two paths end with in common."""
    return sum(takewhile(bool, map(eq, _from_the_end(first), _from_the_end(second))))


def _highest(scores: dict[_Key, int]) -> list[_Key]:
    best = max(scores.values(), default=0)
    return [key for key, score in scores.items() if score == best]
