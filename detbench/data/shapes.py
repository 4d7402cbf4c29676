"""Draws a small data set of discs, squares and triangles, in COCO format."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detbench.data.images.resize import Size
from detbench.files import write_json

_CORNERS = {"disc": 32, "square": 4, "triangle": 3}


def draw_shapes(
    file: Path, images: int, *, seed: int, size: Size = (128, 160), max_objects: int = 4
) -> Path:
    """Write an annotation file, and its JPEGs into a folder of the same name beside it."""
    random, folder = np.random.default_rng(seed), file.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    records, objects = [], list[dict[str, Any]]()
    for image_id in range(1, images + 1):
        blotches = random.integers(0, 110, (3, 4, 3), np.uint8)
        pixels = cv2.resize(blotches, size[::-1], interpolation=cv2.INTER_CUBIC)
        for label, points in _scatter(random, size, int(random.integers(1, max_objects + 1))):
            colour = random.permutation([random.integers(160, 256), *random.integers(40, 256, 2)])
            # OpenCV puts pixel centres on whole numbers, and COCO on halves.
            fixed_point = ((points - 0.5) * 16).round().astype(np.int32)
            cv2.fillPoly(pixels, [fixed_point], colour.tolist(), cv2.LINE_AA, shift=4)
            left, right = points[:, 0].min().item(), points[:, 0].max().item()
            middle, level = points.mean(0).round(2).tolist()
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": image_id,
                    "category_id": label,
                    "bbox": [*points.min(0).tolist(), *np.ptp(points, axis=0).round(2).tolist()],
                    "area": round(cv2.contourArea(points.astype(np.float32)), 2),
                    "segmentation": [points.ravel().tolist()],
                    "keypoints": [z for x in (left, middle, right) for z in (x, level, 2)],
                    "num_keypoints": 3,
                    "iscrowd": 0,
                }
            )
        name = f"{image_id:04d}.jpg"
        noisy = (pixels + random.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8)
        (folder / name).write_bytes(cv2.imencode(".jpg", noisy)[1].tobytes())
        records.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1]})
    names = {"keypoints": ["left", "centre", "right"]}
    categories = [{"id": label, "name": name, **names} for label, name in enumerate(_CORNERS, 1)]
    tree = {"info": {}, "images": records, "annotations": objects, "categories": categories}
    write_json(file, tree)
    return file


def _scatter(
    random: np.random.Generator, size: Size, wanted: int
) -> list[tuple[int, NDArray[np.float64]]]:
    """Return the labels and outlines of up to `wanted` shapes that do not touch."""
    shapes, taken = [], list[tuple[NDArray[np.float64], float]]()
    for _ in range(wanted * 10):
        radius = random.uniform(0.12, 0.24) * min(size)
        centre = random.uniform(radius, np.array(size[::-1]) - radius)
        if len(taken) < wanted and all(np.hypot(*(centre - c)) > radius + r for c, r in taken):
            kind = int(random.integers(len(_CORNERS)))
            corners = list(_CORNERS.values())[kind]
            angles = (np.arange(corners) + 0.5) * 2 * np.pi / corners + random.uniform(-0.3, 0.3)
            outline = centre + radius * np.stack([np.sin(angles), np.cos(angles)], 1)
            shapes.append((kind + 1, outline.round(2)))
            taken.append((centre, radius))
    return shapes
