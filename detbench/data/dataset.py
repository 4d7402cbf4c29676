"""An annotation file joined with its image files, checked before any work starts."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detbench.data.catalog import Location, locate
from detbench.data.coco import Annotations, read_coco
from detbench.data.images import Pixels, header_sizes, read_image, wrong_size
from detbench.errors import InputError, some

_HEADERS_CHECKED = 1000


@dataclass
class Dataset:
    name: str
    annotations: Annotations
    files: NDArray[np.bytes_]

    def __len__(self) -> int:
        return len(self.files)

    def path(self, image: int) -> Path:
        return Path(os.fsdecode(self.files[image]))

    def read(self, image: int) -> Pixels:
        return read_image(self.path(image), self.annotations.size(image))


def open_datasets(specs: tuple[str, ...]) -> list[Dataset]:
    """Open data sets. Files of one name get their folder's in front, to keep results apart."""
    locations = [locate(spec) for spec in specs]
    times, datasets = Counter(location.name for location in locations), list[Dataset]()
    for place, location in enumerate(locations, 1):
        name = location.name
        if times[name] > 1:
            name = f"{location.file.resolve().parent.name}_{name}"
        if any(dataset.name == name for dataset in datasets):
            name = f"{name}_{place}"
        annotations = read_coco(location.file)
        dataset = Dataset(name, annotations, _find_files(location, annotations.file_names))
        _check_headers(dataset)
        datasets.append(dataset)
    return datasets


def class_names(datasets: list[Dataset]) -> list[str]:
    return list(dict.fromkeys(name for dataset in datasets for name in dataset.annotations.names))


def _find_files(location: Location, names: list[str]) -> NDArray[np.bytes_]:
    """Find each image, in the folder and with as much of its written path as fits the most."""

    @cache
    def listing(folder: str) -> dict[str, str]:
        entries = os.listdir(folder) if os.path.isdir(folder) else []
        return {_loose(entry): entry for entry in entries} | {entry: entry for entry in entries}

    def find(root: Path, name: str) -> str | None:
        folder, base = os.path.split(os.path.join(root, name))
        entry = listing(folder).get(base) or listing(folder).get(_loose(base))
        return entry and os.path.join(folder, entry)

    roots = [location.image_dir] if location.image_dir else list(_folders_beside(location.file))
    written = [name.replace("\\", "/").split("/") for name in names]
    # Tools write paths of the machine that they ran on, so leading folders may have to go.
    ways = [(root, kept) for kept in range(max(map(len, written)), 0, -1) for root in roots]
    probes = written[:: max(1, len(written) // 50)]
    root, kept = max(
        ways, key=lambda w: sum(bool(find(w[0], "/".join(x[-w[1] :]))) for x in probes)
    )
    files = [find(root, "/".join(parts[-kept:])) for parts in written]
    if missing := [
        name or "(no file_name)" for name, file in zip(names, files, strict=True) if not file
    ]:
        raise InputError(
            f"{len(missing)} of the {len(names)} images of {location.file} are not in {root}: "
            f"{some(missing)}. Put them there, or name their folder as {location.file}::IMAGE_DIR."
        )
    if len(set(files)) < len(set(map(tuple, written))):
        raise InputError(
            f"Different file names in {location.file} lead to the same file in {root}. Keep the "
            "images in the folders that it names, and give their root as "
            f"{location.file}::IMAGE_DIR."
        )
    return np.array([os.fsencode(str(file)) for file in files])


def _folders_beside(file: Path) -> Iterator[Path]:
    split = file.stem.split("_")[-1]
    for folder in (file.parent, file.parent / ".."):
        for inner in ("", file.stem, split, f"images/{split}", "images", "data", "JPEGImages"):
            yield folder / inner


def _loose(name: str) -> str:
    stem, extension = os.path.splitext(name)
    return stem + extension.lower()


def _check_headers(dataset: Dataset) -> None:
    """Fill in missing sizes, and compare a sample of the others with their files."""
    annotations, faults = dataset.annotations, []
    every = -(-len(dataset) // _HEADERS_CHECKED)
    for image in range(len(dataset)):
        annotated = annotations.size(image)
        if all(annotated) and image % every:
            continue
        try:
            sizes = header_sizes(dataset.path(image))
        except InputError as error:
            faults.append(str(error))
            continue
        if not all(annotated):
            annotations.sizes[image] = sizes[-1]
        elif annotated not in sizes:
            faults.append(wrong_size(dataset.path(image), sizes[0], annotated))
    if faults:
        listed = "\n  ".join(faults[:10])
        raise InputError(f"{len(faults)} images of {annotations.path} are unusable:\n  {listed}")
