"""Reads a YOLO label file's rows: a class, and then fractions of the image's sides."""

import re
from pathlib import Path

from detbench.data.annotations.values import as_number
from detbench.data.readers.common import shapes
from detbench.data.readers.common.labels import LabelledImage
from detbench.files import read_start

_ROW = re.compile(rb"(?m)^[ \t]*+[^\s#]++(?:[ \t]++-?[\d.][\d.,e+-]*+){4}")
_MAX_FRACTION = 2  # A shape may reach past its image, but this far only if it is in pixels.


def has_rows(file: Path) -> bool:
    return _ROW.search(read_start(file, "annotation file")) is not None


def add_rows(
    image: LabelledImage, lines: list[str], names: dict[int, str], *, has_keypoints: bool
) -> None:
    for line in lines:
        words = line.split()
        if not words or line.startswith("#"):
            continue
        try:
            numbers = list(map(float, words[1:]))
            shape = _shape(image, numbers, has_keypoints=has_keypoints)
        except ValueError:
            image.reject(
                "a row is not a class and then a box or a polygon, with decimal points and spaces"
            )
            continue
        if max(map(abs, shape.box)) > _MAX_FRACTION:
            image.reject("a row's numbers are not fractions of the image's sides")
        else:
            image.add(_class_name(image, words[0], names), shape)


def _shape(image: LabelledImage, numbers: list[float], *, has_keypoints: bool) -> shapes.Shape:
    """A box may be followed by a score, or by keypoints. A turned box is a polygon."""
    is_box = len(numbers) in (4, 5)
    if not is_box and (has_keypoints or _ends_in_keypoints(numbers)):
        image.notes.append("an object's keypoints are not read; its box is")
        is_box = True
    if not is_box:
        return shapes.flat_polygon(numbers[: len(numbers) // 2 * 2])  # without any score
    x, y, width, height = numbers[:4]
    if width < 0 or height < 0:
        raise ValueError("a side is negative")
    return shapes.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _ends_in_keypoints(numbers: list[float]) -> bool:
    """Each keypoint is x, y, and a visibility of 0, 1 or 2."""
    visibilities = numbers[6::3]
    return len(numbers) % 3 == 1 and 2 in visibilities and set(visibilities) <= {0, 1, 2}


def _class_name(image: LabelledImage, word: str, names: dict[int, str]) -> str:
    number = as_number(word)  # It may be 1.0, as NumPy writes it.
    if not number.is_integer():
        return word
    if name := names.get(int(number)):
        return name
    image.notes.append(
        "a class has no name in a data.yaml or classes.txt, and is called by its number"
    )
    return str(int(number))
