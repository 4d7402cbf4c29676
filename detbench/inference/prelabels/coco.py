"""Pre-labels as one COCO annotation file."""

from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask

from detbench import outputs
from detbench.data import rle
from detbench.errors import InputError
from detbench.inference.prelabels.labels import Images, Object

_FILE = "annotations.json"


def claimed(folder: Path, names: list[Path]) -> list[Path]:
    if outputs.is_conversion(folder / _FILE):
        raise InputError(
            f"{folder / _FILE} holds labels that `detbench convert` wrote, and the model's would "
            "replace them. Choose another --output."
        )
    return [folder / _FILE]


def write(folder: Path, images: Images, classes: list[str]) -> Path:
    category_ids = {name: number for number, name in enumerate(classes, 1)}
    records = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images(), 1):
        height, width = image.size
        name = image.name.as_posix()
        records.append({"id": image_id, "file_name": name, "height": height, "width": width})
        for found in image.objects:
            ids = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[found.name],
            }
            annotations.append(ids | _annotation(found, image.size))
    categories = [{"id": number, "name": name} for name, number in category_ids.items()]
    content = {"categories": categories, "images": records, "annotations": annotations}
    outputs.write_bytes(folder / _FILE, outputs.as_labels(content, made="predicted"))
    return folder / _FILE


def _annotation(found: Object, size: tuple[int, int]) -> dict[str, Any]:
    polygons = [polygon.ravel().tolist() for polygon in found.polygons]
    _, _, width, height = found.bbox
    area = width * height
    if polygons:
        mask: Any = rle.rasterise(polygons, size)
        area = float(coco_mask.area(mask))
    return {
        "bbox": [round(value, 2) for value in found.bbox],
        "segmentation": polygons,
        "area": round(area, 2),
        "iscrowd": 0,
        "score": round(found.score, 4),
    }
