"""Reads Ultralytics' data.yaml, which names the classes and the images of each split."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from detbench.data.images.formats import IMAGE_SUFFIXES
from detbench.data.readers.common.export import Export
from detbench.data.readers.common.folder import ExportFolder
from detbench.data.readers.common.image_index import path_parts
from detbench.data.readers.common.labels import LabelledImage
from detbench.data.readers.common.lists import read_lines
from detbench.data.readers.common.splits import split_of_name
from detbench.errors import InputError
from detbench.yaml_text import read_yaml

_WHAT = "data set description"
_SUFFIXES = (".yaml", ".yml")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")


class Description(NamedTuple):
    names: dict[int, str]
    images: dict[str, list[str]]  # of each split that could be found
    has_keypoints: bool = False

    def listed_images(self) -> list[str]:
        return [file for files in self.images.values() for file in files]


def find_description(export: Export) -> Description:
    """Read the file that the user named, or else the export's topmost one. It may have none."""
    if export.file and export.file.suffix.lower() not in (".txt", ".names", ".data"):
        return _describe(export, export.file, read_yaml(export.file, _WHAT, all_text=True))
    files = [Path(file) for file in export.folder.files(*_SUFFIXES)]
    files.sort(key=lambda file: (len(file.parts), not file.stem.startswith("data")))
    for file in files:
        if "names" in (tree := _read_if_relevant(file)):
            return _describe(export, file, tree)
    # Where the user named one split's folder, the splits that a file above it lists do not apply.
    for file in export.files_above(*_SUFFIXES):
        if "names" in (tree := _read_if_relevant(file)):
            return Description(_names(tree["names"], file), {}, "kpt_shape" in tree)
    return Description({}, {})


def _read_if_relevant(file: Path) -> dict[Any, Any]:
    """An export may lie in a project that has other YAML files, readable or not."""
    try:
        return read_yaml(file, _WHAT, all_text=True)
    except InputError:
        if file.stem.startswith("data"):
            raise
        return {}


def _describe(export: Export, file: Path, tree: dict[Any, Any]) -> Description:
    if "names" not in tree and "train" not in tree:
        raise export.unknown_format_error()
    images: dict[str, list[str]] = {}
    for key in _SPLIT_KEYS:
        entries = tree.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if found := _find(file.parent, str(tree.get("path") or ""), str(entry)):
                images.setdefault(split_of_name(key) or key, []).extend(_images(export, found))
    return Description(_names(tree.get("names") or [], file), images, "kpt_shape" in tree)


def _names(listed: Any, file: Path) -> dict[int, str]:
    if isinstance(listed, list):
        return {number: str(name) for number, name in enumerate(listed)}
    if isinstance(listed, dict) and all(str(key).isdecimal() and len(key) < 10 for key in listed):
        return {int(key): str(listed[key]) for key in sorted(listed, key=int)}
    raise InputError(
        f"In {file}, names is neither a list nor a mapping from numbers. Write it as "
        "`names: [cat, dog]`."
    )


def _find(folder: Path, base: str, entry: str) -> Path | None:
    if entry.lower() in ("", "null", "none", "~"):
        return None
    return next(filter(os.path.exists, _candidates(folder, base, entry)), None)


def _candidates(folder: Path, base: str, entry: str) -> Iterator[Path]:
    """Yield where a split may be. Its path was often written for another folder or machine."""
    parts = path_parts(entry)
    written = "/".join(parts)
    if not os.path.isabs(written):
        # Roboflow writes ../train/images for a folder beside the file.
        yield folder.joinpath(*(part for part in parts if part != ".."))
    yield folder / "/".join(path_parts(base)) / written
    yield folder / written
    parts = [part for part in (*path_parts(base), *parts) if part not in ("", ".", "..")]
    for start in range(len(parts)):
        ending = parts[start:]
        if any(map(split_of_name, ending)) or not any(map(split_of_name, path_parts(entry))):
            yield folder.joinpath(*ending)


def _images(export: Export, found: Path) -> list[str]:
    """Return the images in a folder, or those that a text file lists."""
    if found.is_dir():
        files = ExportFolder(Path(os.path.abspath(found))).files(*IMAGE_SUFFIXES)
    else:
        listed = [LabelledImage(found, [line]) for line in read_lines(found) if line]
        export.images.find_all(listed)
        files = [image.file for image in listed if image.file]
    export.images.add(files)
    return files
