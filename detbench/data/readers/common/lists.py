"""Reads the text files that list an export's classes, or the images of a split."""

import os
import re
from pathlib import Path

from detbench.data.limits import MAX_LABEL_TEXT_BYTES
from detbench.data.readers.common.export import Export
from detbench.files import read_text

_CLASS_LIST = re.compile(
    r"(?i)(_?classes|class_?names|labels|names|predefined_classes)\.txt|.*\.names|.*darknet\.labels"
)
_IMAGE_LIST = re.compile(r"(?i)(train|val|valid|validation|test|trainval)(\d{4})?\.txt")
_LIST_SUFFIXES = (".txt", ".names", ".labels")


def read_lines(path: Path) -> list[str]:
    text = read_text(path, "annotation file", max_bytes=MAX_LABEL_TEXT_BYTES)
    return [line.strip() for line in text.splitlines()]


def is_list(file: str) -> bool:
    return bool(_CLASS_LIST.fullmatch(os.path.basename(file)))


def is_image_list(file: str) -> bool:
    return bool(_IMAGE_LIST.fullmatch(os.path.basename(file)))


def class_names(export: Export) -> dict[int, str]:
    """Return the name of each class's number, by the nearest file with a name in each line."""
    files = [Path(file) for file in export.folder.files(*_LIST_SUFFIXES) if is_list(file)]
    files.sort(key=lambda file: (file != export.file, len(file.parts)))
    files += [file for file in export.files_above(*_LIST_SUFFIXES) if is_list(file.name)]
    if not files:
        return {}
    return {number: name for number, name in enumerate(read_lines(files[0])) if name}
