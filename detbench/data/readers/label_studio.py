"""Reads Label Studio's JSON and JSON-MIN. Coordinates are percentages of the image's sides."""

import math
import os
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import numpy as np

from detbench.data.images.formats import IMAGE_SUFFIXES
from detbench.data.images.resize import Size
from detbench.data.limits import size_problem
from detbench.data.readers.common import shapes
from detbench.data.readers.common.labels import LabelledImage, Labels, stated_size
from detbench.data.readers.common.shapes import Shape

_Region = dict[str, Any]  # a result's `value`, with its image's size; as JSON-MIN has it

_SIZE_KEYS = ("original_height", "original_width")
_CHANNELS = 4  # A brush mask is an RGBA image, and its alpha is the mask.


def read_label_studio(document: Any, path: Path) -> Labels | None:
    tasks = document if isinstance(document, list) else [document]
    if not any(isinstance(task, dict) and _is_task(task) for task in tasks):
        return None
    labels = Labels([])
    seen_ids = set()
    for task in tasks:
        name = _image_name(task.get("data", task))
        regions = _regions(task, labels, name) if "data" in task else _flat_regions(task)
        if regions is None:
            labels.notes.append(("a task has no annotation; its image is left out", name))
            continue
        if (task.get("id"), name) in seen_ids:  # JSON-MIN repeats a task for each annotation.
            labels.notes.append(("a task has several annotations; one is used", name))
            continue
        seen_ids.add((task.get("id"), name))
        image = LabelledImage(path, [name], in_fractions=True)
        labels.images.append(image)
        for region in regions:
            with image.reading("region"):
                _add_region(image, region)
    return labels


def _is_task(task: dict[str, Any]) -> bool:
    if isinstance(task.get("data"), dict):
        return any(key in task for key in ("annotations", "completions", "predictions"))
    return "annotation_id" in task or bool(_flat_regions(task))


def _image_name(data: dict[str, Any]) -> str:
    """Each project chooses the key of its image. Local storage has the path in a URL's query."""
    paths = []
    for text in (value for value in data.values() if isinstance(value, str)):
        address, _, query = text.partition("?")
        fields = parse_qs(query)
        paths += fields.get("d") or fields.get("filepath") or [address]
    pictures = [path for path in paths if os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES]
    return (pictures or paths)[0]


def _regions(task: dict[str, Any], labels: Labels, name: str) -> list[_Region] | None:
    """Return the regions of the annotation that is marked as ground truth, or else the newest."""
    annotations = task.get("annotations") or task.get("completions") or []
    annotations = [x for x in annotations if not (x.get("was_cancelled") or x.get("skipped"))]
    if not annotations:
        return None
    if len(annotations) > 1:
        labels.notes.append(("a task has several annotations; one is used", name))
    chosen = max(
        reversed(annotations),
        key=lambda x: (bool(x.get("ground_truth")), str(x.get("updated_at") or "")),
    )
    # A shape and its label may be two results with one id.
    regions: dict[object, _Region] = {}
    for position, result in enumerate(chosen["result"]):
        region = regions.setdefault(result.get("id") or position, {"type": result.get("type")})
        region |= {key: result[key] for key in _SIZE_KEYS if key in result}
        region |= result.get("value") or {}
    return list(regions.values())


def _flat_regions(task: dict[str, Any]) -> list[_Region] | None:
    lists = [value for value in task.values() if isinstance(value, list)]
    regions = [x for items in lists for x in items if isinstance(x, dict) and _SIZE_KEYS[0] in x]
    # Where shapes and labels are separate controls, each region is listed under both.
    by_geometry: dict[str, _Region] = {}
    for region in regions:
        geometry = repr([item for item in region.items() if not item[0].endswith("labels")])
        earlier = by_geometry.get(geometry)
        if earlier is not None and _label(earlier) and _label(region):
            geometry += str(len(by_geometry))  # a second object after all
        by_geometry.setdefault(geometry, {}).update(region)
    return list(by_geometry.values()) if regions or task.get("annotation_id") else None


def _label(region: _Region) -> str:
    names = [name for key in region if key.endswith("labels") for name in region[key] or ()]
    return str((names or region.get("choices") or [""])[0])


def _add_region(image: LabelledImage, region: _Region) -> None:
    size = stated_size(*map(region.get, _SIZE_KEYS))
    image.size = image.size or size
    if "rle" in region:
        if size is None or size_problem(size):
            raise ValueError("the mask has no size")
        shape = shapes.painted(_decode_brush(region["rle"], size), 0, 0, size)
    elif "points" in region:
        shape = shapes.polygon((float(x) / 100, float(y) / 100) for x, y in region["points"])
    elif "radiusX" in region or {"width", "height"} <= region.keys():
        shape = _turned_shape(region, size)
    else:
        image.leave_out(str(region.get("type") or "point"))
        return
    image.add(_label(region), shape)


def _turned_shape(region: _Region, size: Size | None) -> Shape:
    """Both kinds turn about their x and y: an ellipse's centre, or a box's first corner."""
    angle = math.radians(float(region.get("rotation") or 0))
    if size is None and angle:
        raise ValueError("angles depend on the image's sides")
    height, width = size or (1000, 1000)

    def pixels(x_key: str, y_key: str) -> tuple[float, float]:
        return float(region[x_key]) * width / 100, float(region[y_key]) * height / 100

    x, y = pixels("x", "y")
    if "radiusX" in region:
        shape = shapes.ellipse((x, y), pixels("radiusX", "radiusY"), angle)
    else:
        box_width, box_height = pixels("width", "height")
        shape = shapes.rotated_box((x, y, x + box_width, y + box_height), angle, pivot=(x, y))
    return shape.scaled(1 / width, 1 / height)


class _Bits:
    """Reads numbers of any width from bytes, the highest bit first."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._position = 0

    def read(self, width: int) -> int:
        end = self._position + width
        if end > 8 * len(self._content):
            raise ValueError("the mask ends early")
        covering = self._content[self._position // 8 : (end + 7) // 8]
        self._position = end
        return (int.from_bytes(covering) >> (-end % 8)) & ((1 << width) - 1)


def _decode_brush(encoded: list[int], size: Size) -> Any:
    """Decode a header and then runs, each of one repeated byte or of several literal bytes."""
    bits = _Bits(bytes(encoded))
    length = bits.read(32)
    value_width = bits.read(5) + 1
    count_widths = [bits.read(4) + 1 for _ in range(4)]
    if length != math.prod(size) * _CHANNELS or value_width != 8:
        raise ValueError("the mask has another size than its image")
    values = bytearray()
    while len(values) < length:
        is_repeated = bits.read(1)
        count = bits.read(count_widths[bits.read(2)]) + 1
        if is_repeated:
            values += bytes([bits.read(8)]) * count
        else:
            values += bits.read(8 * count).to_bytes(count)
    alpha = np.frombuffer(values, np.uint8, length).reshape(*size, _CHANNELS)[..., -1]
    return alpha > alpha.max() // 2  # A brush has soft edges.
