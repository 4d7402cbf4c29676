"""Reads COCO's JSON format.

Each mask is packed as soon as its annotation is parsed. As Python lists, the masks of a file of
COCO's size would take gigabytes.
"""

import json
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detbench.data.annotations.records import CocoRecords
from detbench.data.annotations.segmentations import Segmentations
from detbench.data.sources.catalog import Location
from detbench.files import parse_json, read_text


class _CocoFile(msgspec.Struct):
    images: Any
    categories: Any
    annotations: list[msgspec.Raw]  # left as text, to be parsed one at a time


def read_coco(location: Location) -> CocoRecords:
    """Parse a COCO file, or the dict that a plug-in gives in its place."""
    if location.content is None:
        text = read_text(location.file, "annotation file")
    else:
        text = json.dumps(location.content, default=_to_json_type)
    try:
        return _parse_with_msgspec(text, location.file)
    except (msgspec.DecodeError, RecursionError):
        # Python's parser is slower, but accepts NaN, and says where a file is broken.
        return _parse_with_json(text, location.file)


def _parse_with_msgspec(text: str, path: Path) -> CocoRecords:
    file = msgspec.json.decode(text, type=_CocoFile)
    decoder = msgspec.json.Decoder(dict)
    masks = Segmentations()
    annotations = [masks.pack(decoder.decode(raw)) for raw in file.annotations]
    tree = {"images": file.images, "categories": file.categories, "annotations": annotations}
    return CocoRecords(path, tree, masks)


def _parse_with_json(text: str, path: Path) -> CocoRecords:
    masks = Segmentations()
    tree = parse_json(text, path, "annotation file", masks.pack)
    return CocoRecords(path, tree, masks)


def _to_json_type(value: Any) -> Any:
    """Convert what a plug-in's dict may hold: an RLE's bytes, arrays and NumPy's scalars."""
    if isinstance(value, bytes):
        return value.decode()
    return np.asarray(value).tolist()
