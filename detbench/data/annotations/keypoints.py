"""Reads keypoints, and tells which are each other's mirror image."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_JOINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_KEYPOINTS = ["nose", *(f"{side}_{joint}" for joint in _JOINTS for side in ("left", "right"))]
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def read_keypoints(
    categories: list[dict[str, Any]], records: list[dict[str, Any]], problems: dict[str, list[Any]]
) -> tuple[NDArray[np.float64], list[str]]:
    """Return [M, K, 3] keypoints, which are zeros where unlabelled, and their names."""
    lists = {i: x["keypoints"] for i, x in enumerate(records) if x.get("keypoints")}
    lengths = Counter(len(x) // 3 for x in lists.values() if isinstance(x, list))
    count = lengths.most_common(1)[0][0] if lengths else 0
    points = np.zeros((len(records), count, 3))
    for index, values in lists.items():
        own = np.array(np.nan)
        with suppress(TypeError, ValueError, OverflowError):
            own = np.array(values, np.float64).reshape(count, 3)
        if (np.abs(own) < 1e9).all():
            points[index] = own * (own[:, 2:] > 0)
        else:
            problem = f"keypoints are not {count} times x, y and a flag; they are left out"
            problems[problem].append(records[index]["id"])
    named = (x["keypoints"] for x in categories if isinstance(x.get("keypoints"), list))
    unnamed = COCO_KEYPOINTS if count == len(COCO_KEYPOINTS) else range(count)
    return points, [str(name) for name in next((x for x in named if len(x) == count), unnamed)]


def mirror_order(names: list[str]) -> list[int]:
    """Return each keypoint's counterpart in a flipped image: `left_eye` for `right_eye`."""
    plain = [re.sub("(?<=[a-z])(?=[A-Z])|(?<=^[LR])(?=[A-Z])", "_", name).lower() for name in names]
    side = r"(?<![a-z])(left|right|l|r)(?![a-z])"
    others = [re.sub(side, lambda match: _OTHER_SIDE[match[1]], name) for name in plain]
    return [plain.index(x) if x != plain[i] and x in plain else i for i, x in enumerate(others)]
