"""Tells what the values in a set of masks stand for. No file says so."""

import re
from collections import Counter
from enum import Enum
from pathlib import Path

from detbench.data.readers.common.shapes import Shape
from detbench.data.readers.masks.layout import OBJECT_FOLDER
from detbench.data.readers.masks.regions import Mask

_VOID = 255  # Pascal VOC's mark for pixels that nobody labelled, such as an object's rim
_MAX_VALUE_BESIDE_VOID = 63  # Where levels are spread up to white, 255 is a level like any other.
_MAX_FEW_CLASSES = 10
_MIN_NUMBERED_SHARE = 0.9
_MIN_WHOLE_SHARE = 0.7
_MIN_PIECE_SHARE = 0.2  # of its region's area; a smaller piece is a speck, or a limb


class Meaning(Enum):
    BINARY = "binary: each connected region is an object"
    BY_INSTANCE = (
        "a value for each object. If the values are classes, list their names in a classes.txt "
        "beside the masks"
    )
    BY_CLASS = (
        "a value for each class, and each connected region is an object. If the values are single "
        "objects, put 'instance' into the name of the masks' folder"
    )


def guess_meaning(masks: list[Mask], first_file: Path, *, num_classes: int) -> Meaning:
    """Go by the folder's name, or else by the number of named classes, or else by the values."""
    folders = "/".join(first_file.parts[-3:-1])
    if OBJECT_FOLDER in folders or re.search(r"(?i)instance", first_file.parent.name):
        return Meaning.BY_INSTANCE
    values = {value for mask in masks for value in mask.pieces}
    has_one_value_each = all(len(mask.pieces) <= 1 for mask in masks)
    if num_classes > 1 and values != {255}:
        return Meaning.BY_CLASS
    if has_one_value_each and (len(values) == 1 or values == {1, 255}):
        return Meaning.BINARY
    if re.search(r"(?i)class|semantic", first_file.parent.name):
        return Meaning.BY_CLASS
    ignored = values_without_object(masks, Meaning.BY_CLASS)
    regions = [{v: x for v, x in mask.pieces.items() if v not in ignored} for mask in masks]
    if len(values - ignored) == 1:
        return Meaning.BY_CLASS
    is_by_instance = _look_like_instances([found for found in regions if found])
    return Meaning.BY_INSTANCE if is_by_instance else Meaning.BY_CLASS


def values_without_object(masks: list[Mask], meaning: Meaning) -> set[int]:
    others = {value for mask in masks for value in mask.pieces} - {_VOID}
    if meaning is Meaning.BINARY or not others:
        return set()
    has_palettes = all(mask.palette for mask in masks)
    return {_VOID} if has_palettes or max(others) <= _MAX_VALUE_BESIDE_VOID else set()


def _look_like_instances(masks: list[dict[int, list[Shape]]]) -> bool:
    """Objects get the same values in turn in every mask, or else each a value of its own."""
    occurrences = Counter(value for mask in masks for value in mask)
    used_once = sum(count == 1 for count in occurrences.values())
    if len(occurrences) > _MAX_FEW_CLASSES and used_once > len(occurrences) / 2:
        return True
    in_turn = sorted(occurrences, key=lambda value: (-occurrences[value], value))
    numbered = sum(mask.keys() == set(in_turn[: len(mask)]) for mask in masks)
    counts = {len(mask) for mask in masks}
    regions = [pieces for mask in masks for pieces in mask.values()]
    return (
        numbered >= _MIN_NUMBERED_SHARE * len(masks)
        and (len(counts) > 1 or max(counts) > _MAX_FEW_CLASSES)
        and sum(map(_is_one_object, regions)) >= _MIN_WHOLE_SHARE * len(regions)
    )


def _is_one_object(pieces: list[Shape]) -> bool:
    areas = [piece.area() for piece in pieces]
    return sum(area >= _MIN_PIECE_SHARE * sum(areas) for area in areas) == 1
