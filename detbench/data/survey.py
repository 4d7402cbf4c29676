"""Facts about a data set that bear on training."""

import hashlib
import os
from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from detbench.data.annotations.box_checks import overlaps_with_masks, usable_boxes
from detbench.data.annotations.table import Annotations
from detbench.data.dataset import Dataset
from detbench.data.sampler import GlobalBatchSampler
from detbench.data.training_set import TrainingSet

_POOR_FIT, _MANY = 0.3, 0.2  # So many objects overlap no anchor by more than this IoU.


class AnchorFit(NamedTuple):
    """Sizes are square roots of areas, in pixels of the resized images."""

    objects: list[float]  # at the 5th, 25th, 50th, 75th and 95th percentile
    anchors: list[int]
    poor: float  # share of the objects that no anchor fits, wherever it is put
    advice: str


def anchor_fit(examples: TrainingSet, sampler: GlobalBatchSampler, anchors: Tensor) -> AnchorFit:
    """Compare the objects with anchors of [A, 2] widths and heights."""
    short, long = np.sort(examples.sizes).T
    zoom = np.minimum(np.median(sampler.short_sides) / short, sampler.longest_side / long)
    sides = examples.object_sides() * zoom.repeat(examples.object_counts)[:, None]
    sides, shapes = sides[:: -(-len(sides) // 20_000), None], anchors.cpu().numpy()
    shared = np.minimum(sides, shapes).prod(2)
    poor = float(np.mean((shared / (sides.prod(2) + shapes.prod(1) - shared)).max(1) < _POOR_FIT))
    sizes = np.percentile(np.sqrt(sides.prod(2)), [5, 25, 50, 75, 95]).round(1).tolist()
    nominal = sorted(set(np.sqrt(shapes.prod(1)).round().astype(int).tolist()))
    advice = (
        f"No anchor fits {poor:.0%} of the objects: after resizing, most are {sizes[0]:.0f} to "
        f"{sizes[-1]:.0f} px, and the anchors {nominal[0]} to {nominal[-1]}. Change "
        "their ANCHOR_SIZES or ASPECT_RATIOS, or the images' sizes under INPUT."
    )
    return AnchorFit(sizes, nominal, poor, advice * (poor > _MANY))


def note_shared_images(training: list[Dataset], tests: list[Dataset], *, by_content: bool) -> None:
    """Note the test images that are trained on too: the same file or, if asked, a copy of it."""
    real_folder, seen = cache(os.path.realpath), set[object]()
    for place, dataset in enumerate([*training, *tests]):
        data, trained = dataset.annotations, place < len(training)
        for image_id, file in zip(data.image_ids, dataset.files.tolist(), strict=True):
            identity: object = real_folder(os.path.dirname(file)), os.path.basename(file)
            if file and by_content:
                with open(file, "rb") as content:
                    identity = hashlib.file_digest(content, "sha1").digest()
            if file and identity in seen and (by_content or not trained):
                flatters = "is trained on too, which flatters the scores"
                problem = "is a copy of another" if trained else flatters
                data.problems[f"an image {problem}"].append(image_id)
            if trained:
                seen.add(identity)


def usable_masks(data: Annotations) -> np.ndarray:
    """Draw every mask. Return which cover a pixel and have a usable box, and note the others."""
    present, usable = data.masks.present(), usable_boxes(data)
    covering, astray, owner = present & usable, np.zeros_like(present), data.image_of_object
    for index in np.flatnonzero(covering).tolist():
        covering[index] = data.masks.area(index, data.size(owner[index])) > 0
    overlaps = overlaps_with_masks(data, np.flatnonzero(covering), data.boxes[covering])
    astray[covering] = overlaps < 0.5
    data.note("a mask covers no pixel", present & usable & ~covering)
    data.note("a box and its mask's extent overlap by less than half", astray)
    data.note("an object has no mask; only its box is learnt", usable & ~present & present.any())
    keys = np.column_stack([owner, data.classes, data.boxes])
    again = np.ones_like(present)
    again[np.unique(keys, axis=0, return_index=True)[1]] = False
    data.note("an object has the image, class and box of another", again & usable)
    return covering
