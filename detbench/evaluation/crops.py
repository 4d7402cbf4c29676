"""Cuts out the place of each finding in `analysis.json`, for the report to show."""

import base64
import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detbench import outputs
from detbench.data.dataset import Dataset

CROPS = "crops.json"
_SIDES = {"label_mistakes": 224, "errors": 144}  # in pixels, by the field of the analysis
_CONTEXT = 1.5  # A crop is this much wider than its boxes.
_MIN_WINDOW = 48
_QUALITY = 65
_MAX_PIXELS_DECODED = 2e9  # That takes half a minute, while training waits. Later crops are null.


def write_crops(dataset: Dataset, analysis: dict[str, Any], folder: Path) -> None:
    """Write a JPEG and its window in the image for each finding. Each image is decoded once."""
    image_of_id = {image_id: image for image, image_id in enumerate(dataset.annotations.image_ids)}
    crops: dict[str, list[Any]] = {field: [None] * len(analysis[field]) for field in _SIDES}
    wanted = defaultdict(list)
    for field in _SIDES:
        for position, finding in enumerate(analysis[field]):
            wanted[image_of_id[finding["image_id"]]].append((field, position))
    pixels_decoded = 0
    for image, places in wanted.items():
        if pixels_decoded > _MAX_PIXELS_DECODED:
            break
        pixels_decoded += math.prod(dataset.annotations.size(image))
        picture = Image.fromarray(dataset.read(image))
        for field, position in places:
            crops[field][position] = _crop(picture, analysis[field][position], _SIDES[field])
    outputs.write_json(folder / CROPS, {"detbench": "crops", **crops})


def _crop(picture: Image.Image, finding: dict[str, Any], side: int) -> dict[str, Any]:
    boxes = np.array([finding[part]["bbox"] for part in ("label", "detection") if finding[part]])
    start = boxes[:, :2].min(axis=0)
    end = (boxes[:, :2] + boxes[:, 2:]).max(axis=0)
    length = max(_CONTEXT * (end - start).max(), _MIN_WINDOW)
    size = np.minimum(round(length), picture.size)
    corner = np.clip((start + end - size) // 2, 0, picture.size - size)
    left, top, width, height = (int(value) for value in (*corner, *size))

    zoom = min(1, side / max(width, height))
    small_size = (max(1, round(width * zoom)), max(1, round(height * zoom)))
    small = picture.resize(small_size, box=(left, top, left + width, top + height), reducing_gap=2)
    content = io.BytesIO()
    small.save(content, "JPEG", quality=_QUALITY, optimize=True)
    jpeg = base64.b64encode(content.getvalue()).decode()
    return {"window": [left, top, width, height], "jpeg": jpeg}
