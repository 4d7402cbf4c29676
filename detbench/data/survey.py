"""Looks for what would spoil a training run: leaked test images and bad labels."""

import hashlib
import os
from collections.abc import Hashable, Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from detbench.data.annotations.box_checks import overlaps_with_masks, usable_boxes
from detbench.data.annotations.conflicts import under_two_classes
from detbench.data.annotations.table import Annotations
from detbench.data.annotations.values import Id
from detbench.data.dataset import Dataset, map_in_threads
from detbench.data.images.likeness import Thumbnail, find_likenesses, thumbnail

_MIN_BOX_MASK_IOU = 0.5
_TRAINED_ON = "an image is trained on too, which flatters the scores"
_NEARLY_TRAINED_ON = (
    "an image is nearly the same as one that is trained on, which flatters the scores"
)


def note_shared_images(training: list[Dataset], tests: list[Dataset], *, by_content: bool) -> None:
    """Note the test images that are trained on too.

    Args:
        by_content: compare the files' bytes instead of their paths. That reads every file, and
            also notes the copies among the training images.
    """
    trained_on: set[Hashable] = set()
    for dataset in training:
        for image_id, identity in _identify_images(dataset, by_content=by_content):
            if by_content and identity in trained_on:
                dataset.annotations.problems["an image is a copy of another"].append(image_id)
            trained_on.add(identity)
    for dataset in tests:
        for image_id, identity in _identify_images(dataset, by_content=by_content):
            if identity in trained_on:
                dataset.annotations.problems[_TRAINED_ON].append(image_id)


def note_similar_images(training: list[Dataset], tests: list[Dataset]) -> None:
    """Note the test images that are nearly the same as a training image. This decodes them all.

    Such are a photo's augmented copies, and a video's neighbouring frames.
    """
    known = [small for dataset in training for small in _thumbnails(dataset)]
    paths = [dataset.path(image) for dataset in training for image in range(len(dataset))]
    for dataset in tests:
        annotations = dataset.annotations
        exact_copies = set(annotations.problems.get(_TRAINED_ON, ()))
        for image, match in enumerate(find_likenesses(_thumbnails(dataset), known)):
            reference = annotations.image_reference(image)
            if match is not None and reference not in exact_copies:
                annotations.problems[_NEARLY_TRAINED_ON].append(
                    f"{reference} ({paths[match].name})"
                )


def _thumbnails(dataset: Dataset) -> list[Thumbnail]:
    images = list(range(len(dataset)))
    return list(map_in_threads(lambda image: thumbnail(dataset.read(image)), images))


def _identify_images(dataset: Dataset, *, by_content: bool) -> Iterator[tuple[Id, Hashable]]:
    """Yield the id of each image that was found, with its file's hash or its real path."""
    real_path = cache(os.path.realpath)  # Many images share a folder.
    for image, file in enumerate(dataset.files.tolist()):
        image_id = dataset.annotations.image_reference(image)
        if not file or (by_content and not os.path.isfile(file)):
            continue
        if by_content:
            with open(file, "rb") as content:
                digest = hashlib.file_digest(content, "sha1").digest()
            yield image_id, digest
        else:
            folder, name = os.path.split(file)
            yield image_id, (real_path(folder), name)


def usable_masks(annotations: Annotations) -> NDArray[np.bool_]:
    """Draw every mask, and tell which cover a pixel and have a usable box.

    Notes masks that are missing, blank or away from their box, and objects under two classes.
    """
    has_mask = annotations.masks.present()
    has_box = usable_boxes(annotations)
    image_of_object = annotations.image_of_object

    usable = np.zeros_like(has_mask)
    for index in np.flatnonzero(has_mask & has_box).tolist():
        image_size = annotations.size(image_of_object[index])
        usable[index] = annotations.masks.area(index, image_size) > 0
    annotations.note("a mask covers no pixel", has_mask & has_box & ~usable)

    ious = overlaps_with_masks(annotations, np.flatnonzero(usable), annotations.boxes[usable])
    is_misplaced = np.zeros_like(has_mask)
    is_misplaced[usable] = ious < _MIN_BOX_MASK_IOU
    annotations.note("a box and its mask's extent overlap by less than half", is_misplaced)

    if has_mask.any():
        annotations.note("an object has no mask; only its box is learnt", has_box & ~has_mask)
    conflicts = under_two_classes(annotations)
    annotations.note("an object is labelled twice, under two classes", conflicts)
    return usable
