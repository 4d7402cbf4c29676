"""An annotation file joined with its image files, checked before any work starts."""

import hashlib
import math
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

_HEADERS_CHECKED = 2000  # at most, by a quick check, besides those of images without a size
_MAX_FAULTS_SHOWN = 20
_MAX_MISSING_SHOWN = 10
_MAX_MISSING_SHOWN_BY_FULL_CHECK = 100


@dataclass
class Dataset:
    """A data set's labels, and the file of each of its N images."""

    name: str
    annotations: Annotations
    files: NDArray[np.bytes_]  # [N] paths; empty for an image that was not found

    def __len__(self) -> int:
        return len(self.files)

    def path(self, image: int) -> Path:
        return Path(os.fsdecode(self.files[image]))

    def read(self, image: int) -> Pixels:
        """Decode an image, and refuse it unless it has the annotated size."""
        return read_image(self.path(image), self.annotations.size(image))

    def subset(self, chosen: NDArray[np.bool_], suffix: str = "") -> "Dataset":
        """Return the images that an [N] mask chooses, with `suffix` added to the name."""
        return Dataset(self.name + suffix, self.annotations.subset(chosen), self.files[chosen])

    def choose_fraction(self, fraction: float, seed: object) -> NDArray[np.bool_]:
        """Choose a fraction of the images, and at least one. Returns an [N] mask.

        The choice goes by a hash of each file's name, so adding images changes it little.
        """
        hashes = np.array([_hash_photo(name, seed) for name in self.annotations.file_names])
        num_chosen = max(1, round(fraction * len(self)))
        return hashes <= np.sort(hashes)[num_chosen - 1]


def _hash_photo(file_name: str, seed: object) -> str:
    """Hash a file's name. Roboflow's augmented copies of a photo, NAME.rf.HASH.jpg, hash alike."""
    photo, _, _ = file_name.replace("\\", "/").partition(".rf.")
    return hashlib.sha256(ascii((seed, photo)).encode()).hexdigest()


def open_datasets(
    specs: tuple[str, ...], *, crowds_as_objects: bool = False, fields: tuple[str, ...] = ()
) -> list[Dataset]:
    """Read and check each data set. See `catalog.locate` for the forms of a spec."""
    datasets = []
    for location in _with_distinct_names([locate(spec) for spec in specs]):
        annotations = read_annotations(location, fields)
        dataset, faults = attach_images(location, annotations, decode=False)
        if faults:
            raise _unusable_images_error(annotations.path, faults)
        check_boxes(annotations)
        check_crowds(annotations, as_objects=crowds_as_objects)
        datasets.append(dataset)
    return datasets


def _with_distinct_names(locations: list[Location]) -> list[Location]:
    """Rename data sets that share a name, since each needs its own folder for results.

    They get their folder's name in front and, if that is not enough, their position behind.
    """
    name_counts = Counter(location.name for location in locations)
    renamed: list[Location] = []
    for position, location in enumerate(locations, 1):
        name = location.name
        if name_counts[name] > 1:
            name = f"{location.file.resolve().parent.name}_{name}"
        if any(earlier.name == name for earlier in renamed):
            name = f"{name}_{position}"
        renamed.append(location._replace(name=name))
    return renamed


def class_names(datasets: list[Dataset]) -> list[str]:
    """Return the classes of all data sets, in order of first appearance."""
    names: list[str] = []
    for dataset in datasets:
        names += dataset.annotations.names
    return list(dict.fromkeys(names))


def attach_images(
    location: Location, annotations: Annotations, *, decode: bool
) -> tuple[Dataset, list[str]]:
    """Find the images, and fill in missing sizes. Also return what is wrong with any of them.

    Unless `decode`, only headers are read, and in a large data set only a sample of them.
    """
    root, files = find_images(location, annotations)
    encoded_files = np.array([os.fsencode(file or "") for file in files])
    dataset = Dataset(location.name, annotations, encoded_files)

    faults = []
    missing = [_describe_image(annotations, i) for i, file in enumerate(files) if file is None]
    if missing:
        max_shown = _MAX_MISSING_SHOWN_BY_FULL_CHECK if decode else _MAX_MISSING_SHOWN
        faults.append(
            f"{len(missing)} of the {len(files)} images are not in {root}: "
            f"{some(missing, max_shown)}. Put them there, or name their folder as "
            f"{location.file}::IMAGE_DIR."
        )
    faults += _examine_images(dataset, _images_to_examine(dataset, decode=decode), decode=decode)
    return dataset, faults


def _describe_image(annotations: Annotations, image: int) -> str:
    return f"{annotations.file_names[image] or 'no name'} (id {annotations.image_ids[image]})"


def _images_to_examine(dataset: Dataset, *, decode: bool) -> list[int]:
    stride = 1 if decode else math.ceil(len(dataset) / _HEADERS_CHECKED)
    is_sampled = np.arange(len(dataset)) % stride == 0
    lacks_size = ~dataset.annotations.sizes.all(axis=1)
    is_found = dataset.files != b""
    return np.flatnonzero((is_sampled | lacks_size) & is_found).tolist()


def _examine_images(dataset: Dataset, images: list[int], *, decode: bool) -> list[str]:
    """Store these images' sizes and oddities in the annotations, and return their faults."""
    annotations = dataset.annotations

    def examine(image: int) -> list[str] | InputError:
        annotated_size = annotations.size(image) if annotations.sizes[image].all() else None
        try:
            size, notes = examine_image(dataset.path(image), annotated_size, decode=decode)
        except InputError as error:
            return error  # Raising it would hide the faults of the remaining images.
        annotations.sizes[image] = size
        return notes

    faults = []
    num_threads = len(usable_cores())
    with ThreadPoolExecutor(num_threads) as pool, ProgressBar("images", len(images)) as bar:
        for image, result in zip(images, pool.map(examine, images), strict=True):
            bar.advance()
            image_id = annotations.image_ids[image]
            if isinstance(result, InputError):
                faults.append(f"Image {image_id}: {result}")
            else:
                for note in result:
                    annotations.problems[note].append(image_id)
    return faults


def _unusable_images_error(path: Path, faults: list[str]) -> InputError:
    lines = [f"{path} has unusable images:", *faults[:_MAX_FAULTS_SHOWN]]
    if len(faults) > _MAX_FAULTS_SHOWN:
        lines.append(f"and {len(faults) - _MAX_FAULTS_SHOWN} more, which `detbench check` lists.")
    return InputError("\n  ".join(lines))
