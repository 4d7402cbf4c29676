"""Reads pictures as masks: binary, with a value for each object, or with one for each class."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from detbench.console import ProgressBar, log
from detbench.data import rle
from detbench.data.readers.common import shapes
from detbench.data.readers.common.export import Export
from detbench.data.readers.common.labels import LabelledImage, Labels
from detbench.data.readers.common.shapes import Shape
from detbench.data.readers.masks.layout import class_folders, class_mask_of, find_masks
from detbench.data.readers.masks.legend import Legend, read_legend
from detbench.data.readers.masks.meaning import Meaning, guess_meaning, values_without_object
from detbench.data.readers.masks.regions import Mask, read_mask, read_values
from detbench.runtime.cores import usable_cores


def read_masks(export: Export) -> Labels | None:
    images = find_masks(export)
    if not images:
        return None
    masks = _read_all([image.label_file for image in images])
    legend = read_legend(export)
    meaning = guess_meaning(masks, images[0].label_file, num_classes=len(legend.classes))
    log.info(f"The masks in {export.path} are read as {meaning.value}.", extra={"brief": True})
    ignored = values_without_object(masks, meaning)
    class_of_folder = class_folders(images) if meaning is Meaning.BINARY else {}
    masks_of_image = Counter((image.file, image.label_file.parent) for image in images)

    merged: dict[object, LabelledImage] = {}
    for image, mask in zip(images, masks, strict=True):
        folder = image.label_file.parent
        # An image may have a mask for each object in one folder, or one in each class's folder.
        owner = merged.setdefault((image.file or image, folder in class_of_folder or folder), image)
        owner.size = mask.size
        regions = {value: pieces for value, pieces in mask.pieces.items() if value not in ignored}
        label = class_of_folder.get(folder) or legend.only_class()
        if meaning is Meaning.BY_CLASS:
            _add_by_class(owner, mask, regions, legend)
        elif meaning is Meaning.BY_INSTANCE or masks_of_image[image.file, folder] > 1:
            objects = [shapes.union(pieces) for pieces in regions.values()]
            labels = _classes_of(objects, image.label_file, legend) or [label] * len(objects)
            for shape, name in zip(objects, labels, strict=True):
                owner.add(name, shape)
        else:
            for pieces in regions.values():
                for piece in pieces:
                    owner.add(label, piece)
    return Labels(list(merged.values()), classes=legend.classes)


def _read_all(files: list[Path]) -> list[Mask]:
    masks = []
    pool = ThreadPoolExecutor(len(usable_cores()))
    try:
        with ProgressBar("masks", len(files)) as bar:
            for mask in pool.map(read_mask, files):
                masks.append(mask)
                bar.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return masks


def _add_by_class(
    image: LabelledImage, mask: Mask, regions: dict[int, list[Shape]], legend: Legend
) -> None:
    for value, pieces in regions.items():
        if name := legend.name(value, mask.palette):
            for piece in pieces:
                image.add(name, piece)


def _classes_of(objects: list[Shape], file: Path, legend: Legend) -> list[str] | None:
    """In Pascal VOC's layout, a second mask gives the class under each object."""
    class_file = class_mask_of(file)
    if class_file is None:
        return None
    values, palette = read_values(class_file)
    names = []
    for shape in objects:
        assert shape.mask
        if values.shape != tuple(shape.mask["size"]):
            return None
        under, counts = np.unique(values[rle.decode(shape.mask)], return_counts=True)
        names.append(legend.name(int(under[counts.argmax()]), palette))
    return names
