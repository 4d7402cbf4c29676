"""Parses an annotation file, and packs each mask at once: COCO's would be gigabytes of objects."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detbench.data.segmentations import Segmentations
from detbench.files import parse_json, read_text


class _File(msgspec.Struct):
    images: Any
    categories: Any
    annotations: list[msgspec.Raw]


def parse_coco(path: Path, content: Any) -> tuple[Any, Segmentations]:
    """In the result, each `segmentation` is a place among the masks."""
    own = content is not None
    text = json.dumps(content, default=_plain) if own else read_text(path, "annotation file")
    try:
        file, masks = msgspec.json.decode(text, type=_File), Segmentations()
        records = map(msgspec.json.Decoder(dict).decode, file.annotations)
        return msgspec.structs.asdict(file) | {"annotations": list(map(masks.pack, records))}, masks
    except (msgspec.DecodeError, RecursionError):
        # Python's parser is slower, but takes NaN, and says where a file is broken.
        masks = Segmentations()
        return parse_json(text, path, "annotation file", masks.pack), masks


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
