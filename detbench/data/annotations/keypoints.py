"""Reads keypoints, and tells which are each other's mirror image."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detbench.data.annotations.values import Problems, Record
from detbench.data.limits import MAX_KEYPOINTS, MAX_MAGNITUDE
from detbench.errors import InputError

COCO_KEYPOINTS = [
    "nose",
    "left_eye",
    "right_eye",
    "left_ear",
    "right_ear",
    "left_shoulder",
    "right_shoulder",
    "left_elbow",
    "right_elbow",
    "left_wrist",
    "right_wrist",
    "left_hip",
    "right_hip",
    "left_knee",
    "right_knee",
    "left_ankle",
    "right_ankle",
]

_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])|(?<=^[LR])(?=[A-Z])")  # leftEye, LEye
_SIDE_WORD = re.compile("(?<![a-z])(left|right|l|r)(?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def read_keypoints(
    path: Path, categories: list[Record], objects: list[Record], problems: Problems
) -> tuple[NDArray[np.float64], list[str]]:
    """Return [M, K, 3] keypoints, which are zeros where unlabelled, and their names.

    K is the most common number of keypoints among the objects that have any.
    """
    values_of_object = {
        index: record["keypoints"]
        for index, record in enumerate(objects)
        if record.get("keypoints")
    }
    counts = Counter(
        len(values) // 3 for values in values_of_object.values() if isinstance(values, list)
    )
    num_keypoints = counts.most_common(1)[0][0] if counts else 0
    if num_keypoints > MAX_KEYPOINTS:
        raise InputError(
            f"The objects in {path} have {num_keypoints:,} keypoints, and the limit is "
            f"{MAX_KEYPOINTS:,}. Keep fewer of them."
        )

    keypoints = np.zeros((len(objects), num_keypoints, 3))
    for index, values in values_of_object.items():
        points = _as_keypoints(values, num_keypoints)
        if points is None:
            problem = f"keypoints are not {num_keypoints} times x, y and a flag; they are left out"
            problems[problem].append(objects[index]["id"])
        else:
            is_labelled = points[:, 2:] > 0
            keypoints[index] = points * is_labelled
    return keypoints, _keypoint_names(categories, num_keypoints)


def _as_keypoints(values: Any, num_keypoints: int) -> NDArray[np.float64] | None:
    """Return [K, 3] plausible numbers, or else None."""
    try:
        points = np.array(values, np.float64).reshape(num_keypoints, 3)
    except (TypeError, ValueError, OverflowError):
        return None
    is_plausible = (np.abs(points) < MAX_MAGNITUDE).all()  # False for NaN too
    return points if is_plausible else None


def _keypoint_names(categories: list[Record], num_keypoints: int) -> list[str]:
    """Return the first category's names that fit the count, or else COCO's, or else numbers."""
    for category in categories:
        names = category.get("keypoints")
        if isinstance(names, list) and len(names) == num_keypoints:
            return [str(name) for name in names]
    if num_keypoints == len(COCO_KEYPOINTS):
        return list(COCO_KEYPOINTS)
    return [str(index) for index in range(num_keypoints)]


def mirror_order(names: list[str]) -> list[int]:
    """Return the index of each keypoint's counterpart in a flipped image.

    That of `right_eye` is `left_eye`. A keypoint without a counterpart keeps its own index.
    """
    snake_case_names = [_CAMEL_CASE_BOUNDARY.sub("_", name).lower() for name in names]
    order = []
    for index, name in enumerate(snake_case_names):
        counterpart = _SIDE_WORD.sub(lambda match: _OTHER_SIDE[match[1]], name)
        if counterpart != name and counterpart in snake_case_names:
            order.append(snake_case_names.index(counterpart))
        else:
            order.append(index)
    return order
