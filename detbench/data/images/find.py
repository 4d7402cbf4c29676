"""Finds the files that an annotation file names, which were often labelled on another machine."""

import os
import unicodedata
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from detbench.data.annotations.table import Annotations
from detbench.data.catalog import Location
from detbench.errors import InputError


def find_images(location: Location, data: Annotations) -> tuple[Path, list[str]]:
    """Return the folder that fits the most names, and each image's file there, or ""."""

    @cache
    def listing(folder: str) -> tuple[set[str], dict[str, str]]:
        entries = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
        return set(entries), {_loose(entry): entry for entry in entries}

    def find(root: Path, name: str) -> str:
        folder, base = os.path.split(os.path.join(root, name))
        if not os.path.basename(folder).isascii() and not listing(folder)[0]:
            folder = find(Path(folder).parent, os.path.basename(folder))
        exact, loose = listing(folder)
        entry = base if base in exact else loose.get(_loose(base))
        return os.path.join(folder, entry) if entry else ""

    def attempt(root: Path, kept: int, name: str) -> str:
        if name in listing(str(root))[0]:  # the usual case, or a name that has backslashes here too
            return f"{root}{os.sep}{name}"
        inner = "/".join(_parts(name)[-kept:])
        return find(root, inner.lstrip("/") if location.image_dir else inner)

    # Leading folders may have to go. The same number of them stays in every name.
    names, probes = data.file_names, data.file_names[:: max(1, len(data.file_names) // 50)]
    roots = [location.image_dir] if location.image_dir else list(_folders_beside(location.file))
    depth = min(max(len(_parts(name)) for name in names), 32)
    ways = [(root, kept) for kept in range(depth, 0, -1) for root in roots]
    root, kept = max(ways, key=lambda way: sum(bool(attempt(way[0], way[1], x)) for x in probes))
    files, first = [attempt(root, kept, name) for name in names], dict[str, str]()
    for image_id, name, file in zip(data.image_ids, names, files, strict=True):
        if file in first and _parts(first[file]) != _parts(name):
            raise InputError(
                f"{first[file]} and {name} in {location.file} both lead to {file}. Keep the images "
                f"in the folders that it names, and give their root as {location.file}::IMAGE_DIR."
            )
        if file in first:
            data.problems["an image file is listed under a second id"].append(image_id)
        elif file:
            first[file] = name
        if file and not file.endswith(name):
            data.problems["an image is found under another path or spelling"].append(image_id)
    return root, files


def _parts(name: str) -> list[str]:
    return name.replace("\\", "/").split("/")


def _folders_beside(file: Path) -> Iterator[Path]:
    split = file.stem.split("_")[-1]
    for folder in (file.parent, file.parent / ".."):
        for inner in ("", file.stem, split, f"images/{split}", "images", "data", "JPEGImages"):
            yield folder / inner


def _loose(name: str) -> str:
    """macOS decomposes accents, web tools escape spaces, and cameras write .JPG."""
    stem, extension = os.path.splitext(unicodedata.normalize("NFC", unquote(name)))
    return stem + extension.lower()
