"""Reads CVAT's XML, for images and for video."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from detbench.data.images.resize import Size
from detbench.data.readers.common import shapes
from detbench.data.readers.common.labels import LabelledImage, Labels, stated_size
from detbench.data.readers.common.shapes import Point, Shape
from detbench.data.readers.common.splits import split_of_name


def read_cvat(root: Element, path: Path) -> Labels | None:
    if root.tag != "annotations":
        return None
    labels = Labels([], splits=defaultdict(list))
    for label in root.iterfind("meta//labels/label"):
        is_joint = label.find("parent") is not None
        if not is_joint and label.findtext("type") not in ("tag", "skeleton", "points", "cuboid"):
            labels.classes.append(label.findtext("name", ""))
    for element in root.iterfind("image"):
        size = stated_size(element.get("height"), element.get("width"))
        image = _add_image(labels, path, element.attrib["name"], size, element)
        for shape in element:
            _add_shape(image, shape, shape.attrib)
    _add_tracks(labels, root, path)
    return labels


def _add_image(
    labels: Labels, path: Path, name: str, size: Size | None, element: Element
) -> LabelledImage:
    """A project's export has a folder of images for each subset, and names may repeat in them."""
    image = LabelledImage(path, [name], size)
    labels.images.append(image)
    subset = element.get("subset", "default")
    if subset != "default":
        image.names = [f"{subset}/{name}"]
    if split := split_of_name(subset):
        labels.splits[split].append(image)
    return image


def _add_tracks(labels: Labels, root: Element, path: Path) -> None:
    """A track has a shape for each of its frames, interpolated or not."""
    size = stated_size(
        root.findtext("meta//original_size/height"), root.findtext("meta//original_size/width")
    )
    frames: dict[tuple[str, int], LabelledImage] = {}
    for track in root.iterfind("track"):
        subset = track.get("subset", "")
        for shape in track:
            if shape.get("outside") == "1":  # It marks where the object has left.
                continue
            number = int(shape.attrib["frame"])
            if (subset, number) not in frames:
                name = f"frame_{number:06d}"
                frames[subset, number] = _add_image(labels, path, name, size, track)
            _add_shape(frames[subset, number], shape, track.attrib)


def _add_shape(image: LabelledImage, shape: Element, owner: dict[str, str]) -> None:
    """`owner` holds the label and the group, which in a video are the track's."""
    label = owner.get("label", "")
    group = None if owner.get("group_id", "0") == "0" else owner["group_id"]
    with image.reading(shape.tag):
        angle = math.radians(float(shape.get("rotation", 0)))
        if shape.tag == "box":
            x1, y1, x2, y2 = _numbers(shape, "xtl", "ytl", "xbr", "ybr")
            image.add(label, shapes.rotated_box((x1, y1, x2, y2), angle), group=group)
        elif shape.tag == "ellipse":
            x, y, x_radius, y_radius = _numbers(shape, "cx", "cy", "rx", "ry")
            image.add(label, shapes.ellipse((x, y), (x_radius, y_radius), angle), group=group)
        elif shape.tag == "polygon":
            image.add(label, shapes.polygon(_points(shape)), group=group)
        elif shape.tag == "polyline":
            image.add_line(label, _points(shape), group=group)
        elif shape.tag == "mask":
            image.add(label, _painted(shape, image), group=group)
        else:
            image.leave_out(shape.tag)


def _numbers(shape: Element, *names: str) -> list[float]:
    return [float(shape.attrib[name]) for name in names]


def _points(shape: Element) -> list[Point]:
    pairs = [point.split(",") for point in shape.attrib["points"].split(";") if point.strip()]
    return [(float(x), float(y)) for x, y in pairs]


def _painted(shape: Element, image: LabelledImage) -> Shape:
    """The runs go along the rows of the mask's own box, background first."""
    left, top, width, height = map(int, _numbers(shape, "left", "top", "width", "height"))
    runs = [int(run) for run in shape.attrib["rle"].split(",")]
    if image.size is None or min(runs) < 0 or sum(runs) > 4 * math.prod(image.size):
        raise ValueError("the mask does not fit its image")
    patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return shapes.painted(patch, left, top, image.size)
