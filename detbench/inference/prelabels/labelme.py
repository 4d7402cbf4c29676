"""Pre-labels as LabelMe's JSON, one file for each image."""

import os
from pathlib import Path
from typing import Any

from detbench import outputs
from detbench.inference.prelabels.labels import Images, Object

_FOLDER = "labelme"
_VERSION = "5.0.0"  # of LabelMe, whose format this is


def claimed(folder: Path, names: list[Path]) -> list[Path]:
    return [_file(folder, name) for name in names]


def write(folder: Path, images: Images, classes: list[str]) -> Path:
    for image in images():
        file = _file(folder, image.name)
        height, width = image.size
        numbered = enumerate(image.objects, 1)
        content: dict[str, Any] = {
            "version": _VERSION,
            "flags": {},
            "shapes": [shape for number, found in numbered for shape in _shapes(found, number)],
            "imagePath": Path(os.path.relpath(image.file, file.parent.resolve())).as_posix(),
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        # Readers pass over files marked as predicted. Here, an unedited file may be approved.
        outputs.write_bytes(file, outputs.as_labels(content, made="drafted"), durable=False)
    return folder / _FOLDER


def _file(folder: Path, name: Path) -> Path:
    return folder / _FOLDER / name.with_suffix(".json")


def _shapes(found: Object, number: int) -> list[dict[str, Any]]:
    """Return a shape for each part. The parts of one object form a group."""
    group = number if len(found.polygons) > 1 else None
    common: dict[str, Any] = {"label": found.name, "group_id": group, "flags": {}}
    if not found.polygons:
        x, y, width, height = found.bbox
        return [common | {"shape_type": "rectangle", "points": [[x, y], [x + width, y + height]]}]
    return [
        common | {"shape_type": "polygon", "points": polygon.tolist()} for polygon in found.polygons
    ]
