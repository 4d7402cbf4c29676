"""Parses an annotation file, and packs each mask at once: COCO's would be gigabytes of objects."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from detbench.data.annotations.segmentations import Segmentations
from detbench.data.annotations.table import CocoRecords
from detbench.data.catalog import Location
from detbench.files import parse_json, read_text


class _File(msgspec.Struct):
    images: Any
    categories: Any
    annotations: list[msgspec.Raw]


def read_coco(location: Location) -> CocoRecords:
    path, content = location.file, location.content
    own = content is not None
    text = json.dumps(content, default=_plain) if own else read_text(path, "annotation file")
    try:
        file, masks = msgspec.json.decode(text, type=_File), Segmentations()
        records = map(msgspec.json.Decoder(dict).decode, file.annotations)
        tree = msgspec.structs.asdict(file) | {"annotations": list(map(masks.pack, records))}
    except (msgspec.DecodeError, RecursionError):
        # Python's parser is slower, but takes NaN, and says where a file is broken.
        masks = Segmentations()
        tree = parse_json(text, path, "annotation file", masks.pack)
    return CocoRecords(path, tree, masks)


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else np.asarray(value).tolist()


@contextmanager
def without_gc() -> Iterator[None]:
    """While millions of records are made, the collector would search them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
