"""Draws a small data set of discs, squares and triangles, in COCO format."""

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from detbench import outputs
from detbench.data.annotations.values import Record
from detbench.data.images.resize import Size

_CORNERS_OF_CLASS = {"disc": 32, "square": 4, "triangle": 3}
_KEYPOINT_NAMES = ["left", "centre", "right"]
_VISIBLE = 2  # COCO's flag for a keypoint

_SIZE = (128, 160)
_MAX_OBJECTS = 4
_ATTEMPTS_PER_SHAPE = 10
_RADIUS_RANGE = (0.12, 0.24)  # as shares of the image's short side
_MAX_TILT = 0.3  # radians
_SUBPIXEL_BITS = 4

# Levels from 0 to 255. Each shape is brighter than the background in at least one channel.
_MAX_BACKGROUND = 110
_MIN_BRIGHT_CHANNEL = 160
_MIN_OTHER_CHANNELS = 40
_NOISE_STD = 4


class _Shape(NamedTuple):
    label: int  # from 1
    outline: NDArray[np.float64]  # [corners, 2] x and y
    centre: NDArray[np.float64]
    radius: float


def draw_shapes(
    file: Path, images: int, *, seed: int, size: Size = _SIZE, max_objects: int = _MAX_OBJECTS
) -> Path:
    """Write an annotation file, and its JPEGs into a folder of the same name beside it."""
    files = shape_files(file, images, seed=seed, size=size, max_objects=max_objects)
    outputs.write_all(files)
    return file


def shape_files(
    file: Path, images: int, *, seed: int, size: Size = _SIZE, max_objects: int = _MAX_OBJECTS
) -> dict[Path, bytes]:
    """Return the content of each file that `draw_shapes` writes."""
    rng = np.random.default_rng(seed)
    files = {}
    height, width = size

    image_records: list[Record] = []
    annotations: list[Record] = []
    for image_id in range(1, images + 1):
        pixels, shapes = _draw_image(rng, size, max_objects)
        name = f"{image_id:04d}.jpg"
        _, jpeg = cv2.imencode(".jpg", pixels)
        files[file.with_suffix("") / name] = jpeg.tobytes()
        image_records.append({"id": image_id, "file_name": name, "height": height, "width": width})
        for shape in shapes:
            annotations.append(_annotate(shape, object_id=len(annotations) + 1, image_id=image_id))

    categories = [
        {"id": label, "name": name, "keypoints": _KEYPOINT_NAMES}
        for label, name in enumerate(_CORNERS_OF_CLASS, 1)
    ]
    tree = {
        "info": {},
        "images": image_records,
        "annotations": annotations,
        "categories": categories,
    }
    files[file] = json.dumps(tree).encode() + b"\n"
    return files


def _draw_image(
    rng: np.random.Generator, size: Size, max_objects: int
) -> tuple[NDArray[np.uint8], list[_Shape]]:
    """Draw bright shapes on a dark, blotchy background, and add noise."""
    height, width = size
    blotches = rng.integers(0, _MAX_BACKGROUND, (3, 4, 3), np.uint8)
    pixels = cv2.resize(blotches, (width, height), interpolation=cv2.INTER_CUBIC)
    shapes = _scatter_shapes(rng, size, max_shapes=int(rng.integers(1, max_objects + 1)))
    for shape in shapes:
        bright_channel = rng.integers(_MIN_BRIGHT_CHANNEL, 256)
        other_channels = rng.integers(_MIN_OTHER_CHANNELS, 256, 2)
        colour = rng.permutation([bright_channel, *other_channels])
        # OpenCV puts pixel centres on whole numbers, and COCO on halves.
        fixed_point = ((shape.outline - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
        cv2.fillPoly(pixels, [fixed_point], colour.tolist(), cv2.LINE_AA, shift=_SUBPIXEL_BITS)
    noisy = pixels + rng.normal(0, _NOISE_STD, pixels.shape)
    return noisy.clip(0, 255).astype(np.uint8), shapes


def _scatter_shapes(rng: np.random.Generator, size: Size, max_shapes: int) -> list[_Shape]:
    """Return up to `max_shapes` shapes that do not touch."""
    height, width = size
    shapes: list[_Shape] = []
    # Every attempt draws its numbers, even after the last shape. Stopping would change the data.
    for _ in range(max_shapes * _ATTEMPTS_PER_SHAPE):
        radius = rng.uniform(*_RADIUS_RANGE) * min(size)
        centre = rng.uniform(radius, np.array([width, height]) - radius)
        if len(shapes) < max_shapes and _is_clear_of(shapes, centre, radius):
            shapes.append(_random_shape(rng, centre, radius))
    return shapes


def _is_clear_of(shapes: list[_Shape], centre: NDArray[np.float64], radius: float) -> bool:
    return all(np.hypot(*(centre - shape.centre)) > radius + shape.radius for shape in shapes)


def _random_shape(rng: np.random.Generator, centre: NDArray[np.float64], radius: float) -> _Shape:
    """Return a slightly tilted regular polygon of a random class."""
    class_index = int(rng.integers(len(_CORNERS_OF_CLASS)))
    num_corners = list(_CORNERS_OF_CLASS.values())[class_index]
    tilt = rng.uniform(-_MAX_TILT, _MAX_TILT)
    angles = (np.arange(num_corners) + 0.5) * 2 * np.pi / num_corners + tilt
    outline = centre + radius * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    return _Shape(label=class_index + 1, outline=outline.round(2), centre=centre, radius=radius)


def _annotate(shape: _Shape, *, object_id: int, image_id: int) -> Record:
    outline = shape.outline
    left, top = outline.min(axis=0).tolist()
    right = outline[:, 0].max().item()
    width, height = np.ptp(outline, axis=0).round(2).tolist()
    centre_x, centre_y = outline.mean(axis=0).round(2).tolist()
    keypoints = []
    for x in (left, centre_x, right):
        keypoints += [x, centre_y, _VISIBLE]
    return {
        "id": object_id,
        "image_id": image_id,
        "category_id": shape.label,
        "bbox": [left, top, width, height],
        "area": round(cv2.contourArea(outline.astype(np.float32)), 2),
        "segmentation": [outline.ravel().tolist()],
        "keypoints": keypoints,
        "num_keypoints": len(_KEYPOINT_NAMES),
        "iscrowd": 0,
    }
