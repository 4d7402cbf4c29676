"""An annotation file joined with its image files, checked before any work starts."""

import hashlib
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detbench.console import ProgressBar
from detbench.data.annotations.box_checks import check_boxes, check_crowds
from detbench.data.annotations.table import Annotations
from detbench.data.catalog import Location, locate
from detbench.data.images.decode import examine_image, read_image
from detbench.data.images.find import find_images
from detbench.data.images.resize import Pixels
from detbench.data.readers import read_annotations
from detbench.errors import InputError, some
from detbench.runtime.cores import usable_cores

_HEADERS_CHECKED = 2000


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

    def only(self, chosen: NDArray[np.bool_], suffix: str = "") -> "Dataset":
        return Dataset(self.name + suffix, self.annotations.only(chosen), self.files[chosen])

    def draw(self, fraction: float, seed: object) -> NDArray[np.bool_]:
        """Choose at least one image by a hash of its name, so that new images move few others.

        Roboflow's augmented copies of one photo, `NAME.rf.HASH.jpg`, are chosen together.
        """
        names = (name.replace("\\", "/") for name in self.annotations.file_names)
        photos = (ascii((seed, name.partition(".rf.")[0])).encode() for name in names)
        keys = np.array([hashlib.sha256(photo).hexdigest() for photo in photos])
        return keys <= np.sort(keys)[max(1, round(fraction * len(self))) - 1]


def open_datasets(
    specs: tuple[str, ...], *, crowds_as_objects: bool = False, fields: tuple[str, ...] = ()
) -> list[Dataset]:
    """Open data sets. Files of one name get their folder's in front, to keep results apart."""
    locations = [locate(spec) for spec in specs]
    times, datasets = Counter(location.name for location in locations), list[Dataset]()
    for place, location in enumerate(locations, 1):
        name = location.name
        if times[name] > 1:
            name = f"{location.file.resolve().parent.name}_{name}"
        if any(dataset.name == name for dataset in datasets):
            name = f"{name}_{place}"
        data = read_annotations(location, fields)
        dataset, faults = with_images(location._replace(name=name), data, decode=False)
        if faults:
            raise unusable_images(data, faults)
        check_boxes(data)
        check_crowds(data, as_objects=crowds_as_objects)
        datasets.append(dataset)
    return datasets


def class_names(datasets: list[Dataset]) -> list[str]:
    return list(dict.fromkeys(name for dataset in datasets for name in dataset.annotations.names))


def with_images(
    location: Location, data: Annotations, *, decode: bool
) -> tuple[Dataset, list[str]]:
    """Find the images, and fill in missing sizes. Also return what is wrong with any of them.

    Unless `decode`, only headers are read, and in a large data set only a sample of them.
    """
    root, files = find_images(location, data)
    dataset = Dataset(location.name, data, np.array([os.fsencode(file) for file in files]))
    faults = []
    if missing := [i for i, file in enumerate(files) if not file]:
        names = [f"{data.file_names[i] or 'no name'} (id {data.image_ids[i]})" for i in missing]
        faults.append(
            f"{len(missing)} of the {len(files)} images are not in {root}: "
            f"{some(names, 100 if decode else 10)}. Put them there, or name their folder as "
            f"{location.file}::IMAGE_DIR."
        )

    def examine(image: int) -> list[str] | InputError:
        size = data.size(image) if data.sizes[image].all() else None
        try:
            data.sizes[image], notes = examine_image(dataset.path(image), size, decode=decode)
        except InputError as error:
            return error
        return notes

    every = 1 if decode else -(-len(files) // _HEADERS_CHECKED)
    sample = (np.arange(len(files)) % every == 0) | ~data.sizes.all(1)
    images = np.flatnonzero(sample & (dataset.files != b"")).tolist()
    threads = len(usable_cores())
    with ThreadPoolExecutor(threads) as pool, ProgressBar("images", len(images)) as bar:
        for image, found in zip(images, pool.map(examine, images), strict=True):
            bar.advance()
            if isinstance(found, InputError):
                faults.append(f"Image {data.image_ids[image]}: {found}")
            for note in found if isinstance(found, list) else ():
                data.problems[note].append(data.image_ids[image])
    return dataset, faults


def unusable_images(data: Annotations, faults: list[str]) -> InputError:
    rest = [f"and {len(faults) - 20} more, which `detbench check` lists."] * (len(faults) > 20)
    return InputError("\n  ".join([f"{data.path} has unusable images:", *faults[:20], *rest]))
