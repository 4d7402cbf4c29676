"""Reads LabelMe's JSON, one file for each image. AnyLabeling and X-AnyLabeling write it too."""

import base64
import io
import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from detbench.data.images.formats import read_header
from detbench.data.images.header import Damaged, Unsupported
from detbench.data.readers.common import shapes
from detbench.data.readers.common.image_index import names_for
from detbench.data.readers.common.labels import LabelledImage, Labels, stated_size
from detbench.data.readers.common.shapes import Point, Shape
from detbench.files import read_json

_NO_OBJECT = ("__ignore__", "_background_")


def read_labelme(document: Any, path: Path) -> Labels | None:
    if not (isinstance(document, dict) and "shapes" in document):
        return None
    if "imagePath" not in document and "imageData" not in document:
        return None
    image = LabelledImage(
        path,
        names_for(path, document.get("imagePath") or ""),
        stated_size(document.get("imageHeight"), document.get("imageWidth")),
        embedded=partial(_embedded_image, path) if document.get("imageData") else None,
    )
    group_sizes = Counter(map(_part_of, document["shapes"]))
    for entry in document["shapes"]:
        kind = str(entry.get("shape_type") or "polygon").strip().lower()
        with image.reading(kind):
            _add_shape(image, entry, kind, is_part=group_sizes[_part_of(entry)] > 1)
    return Labels([image])


def _part_of(entry: dict[str, Any]) -> tuple[str, str]:
    return str(entry.get("label")), str(entry.get("group_id"))


def _add_shape(image: LabelledImage, entry: dict[str, Any], kind: str, *, is_part: bool) -> None:
    label = str(entry.get("label") or "")
    group = entry.get("group_id")
    points = [(float(x), float(y)) for x, y in entry["points"]]
    if label in _NO_OBJECT:
        image.leave_out(label)
    elif kind == "linestrip":
        image.add_line(label, points, group=group)
    elif kind in ("polygon", "rotation", "oriented_rectangle", "quadrilateral"):
        image.add(label, shapes.polygon(points), group=group)
    elif kind == "rectangle":
        xs, ys = zip(*points, strict=True)  # two corners, or all four
        box = shapes.box(min(xs), min(ys), max(xs), max(ys))
        image.add(label, box.filled() if is_part and group is not None else box, group=group)
    elif kind == "circle":
        centre, on_rim = points
        radius = math.dist(centre, on_rim)
        image.add(label, shapes.ellipse(centre, (radius, radius)), group=group)
    elif kind == "mask":
        image.add(label, _painted(entry["mask"], points[0], image), group=group)
    else:
        image.leave_out(kind)


def _painted(encoded_png: str, top_left: Point, image: LabelledImage) -> Shape:
    try:
        header = read_header(io.BytesIO(base64.b64decode(encoded_png)))
        if image.size is None or math.prod(header.stored_size) > 4 * math.prod(image.size):
            raise ValueError("the mask does not fit its image")
        samples = header.decode()
    except (Damaged, Unsupported, OSError, SyntaxError) as error:
        raise ValueError(error) from None
    patch = samples.reshape(*samples.shape[:2], -1).max(axis=2) > 0
    return shapes.painted(patch, round(top_left[0]), round(top_left[1]), image.size)


def _embedded_image(path: Path) -> bytes:
    """Read the file again, since all images together might not fit in memory."""
    return base64.b64decode(read_json(path, "annotation file")["imageData"])
