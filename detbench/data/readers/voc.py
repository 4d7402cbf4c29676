"""Reads Pascal VOC's XML, one file for each image, with roLabelImg's and Roboflow's additions."""

from pathlib import Path
from xml.etree.ElementTree import Element

from detbench.data.annotations.values import as_flag
from detbench.data.readers.common import shapes
from detbench.data.readers.common.image_index import names_for
from detbench.data.readers.common.labels import LabelledImage, Labels, stated_size
from detbench.data.readers.common.shapes import Shape

_CORNERS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")


def read_voc(root: Element, path: Path) -> Labels | None:
    if root.tag.lower() != "annotation":
        return None
    size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
    image = LabelledImage(path, names_for(path, _text(root, "filename")), size)
    for element in root.iter("object"):
        if as_flag(_text(element, "deleted")):  # LabelMe's web tool keeps what was deleted.
            continue
        with image.reading("box"):
            # VOC neither trains on difficult objects nor scores them, as COCO does with crowds.
            is_difficult = as_flag(_text(element, "difficult"))
            image.add(_text(element, "name"), _shape(element), is_crowd=is_difficult)
            if is_difficult:
                image.notes.append("an object is marked as difficult, and counts as a crowd")
        for _ in element.iterfind("part"):
            image.leave_out("part")
    return Labels([image])


def _shape(element: Element) -> Shape:
    if (turned := element.find("robndbox")) is not None:
        x, y, width, height, angle = _numbers(turned, "cx", "cy", "w", "h", "angle")
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return shapes.rotated_box(corners, angle)
    if outlines := [outline for outline in element.iterfind("polygon") if len(outline)]:
        return shapes.union([_polygon(outline) for outline in outlines])
    x1, y1, x2, y2 = shapes.box(*_numbers(element, *_CORNERS)).box
    if x1 == x2 or y1 == y2:
        return Shape((x1, y1, x2, y2))  # a slip of the mouse, which the checks will name
    # Pixels count from 1, and a box includes its last. Many tools write a 0 nevertheless.
    return Shape((x1 - 1 if x1 >= 1 else x1, y1 - 1 if y1 >= 1 else y1, x2, y2))


def _polygon(outline: Element) -> Shape:
    """Read <x1>, <y1>, <x2>, ... or else <pt><x>, <y></pt>, ..."""
    coordinates = [child for child in outline.iter() if child.tag[0] in "xy"]
    return shapes.flat_polygon([float(child.text or "") for child in coordinates])


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _numbers(element: Element, *paths: str) -> list[float]:
    return [float(_text(element, path)) for path in paths]
