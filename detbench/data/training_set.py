"""The images and objects that a run trains on, from one data set or several."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from detbench.data.coco import Annotations, Id
from detbench.data.dataset import Dataset
from detbench.data.images import Pixels
from detbench.errors import InputError
from detbench.ops.boxes import sides
from detbench.ops.geometry import Geometry

BITMAP_SIDE = 112  # Four times a 28x28 target, which then agrees with the polygon's on 99%.


class Example(NamedTuple):
    """An image and its G objects, in its own pixels."""

    pixels: Pixels
    boxes: NDArray[np.float32]  # [G, 4] xyxy
    labels: NDArray[np.int64]  # [G]
    masks: NDArray[np.bool_]  # [G, M, M]
    mask_windows: NDArray[np.float64]  # [G, 4]


class _Source:
    """One data set's trainable objects: no crowds, and boxes that have an area when clipped."""

    def __init__(self, dataset: Dataset, classes: list[str], geometry: Geometry) -> None:
        self.dataset, data = dataset, dataset.annotations
        owner, xywh = data.image_of_object, torch.from_numpy(data.boxes).float()
        boxes = torch.cat([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], 1)
        boxes = geometry.clip(boxes, torch.from_numpy(data.sizes[owner]))
        has_area = (sides(boxes) > geometry.inset).all(1).numpy()
        _check_boxes(data, has_area)
        self.boxes, self.usable = boxes.numpy(), has_area & ~data.crowd
        self.labels = np.array([classes.index(name) + 1 for name in data.names])[data.classes]
        self.counts = np.bincount(owner[self.usable], minlength=len(dataset))
        # An image without annotations is background. One that lost all of its own is not.
        self.images = np.flatnonzero((self.counts > 0) | (np.diff(data.first_object) == 0))


class TrainingSet:
    def __init__(
        self, datasets: list[Dataset], classes: list[str], geometry: Geometry, *, masks: bool
    ) -> None:
        self.datasets, self.classes = datasets, classes
        self._bitmap_side = BITMAP_SIDE if masks else 0
        sources = self._sources = [_Source(dataset, classes, geometry) for dataset in datasets]
        self._source = np.concatenate([np.full(len(x.images), i) for i, x in enumerate(sources)])
        self._image = np.concatenate([x.images for x in sources])
        self.sizes = np.concatenate([x.dataset.annotations.sizes[x.images] for x in sources])
        self.object_counts = np.concatenate([x.counts[x.images] for x in sources])

        paths = ", ".join(str(dataset.annotations.path) for dataset in datasets)
        if not self.object_counts.any():
            crowds = sum(int(dataset.annotations.crowd.sum()) for dataset in datasets)
            cause = (
                f"its {crowds} with iscrowd set are only ever ignored" if crowds else "label some"
            )
            raise InputError(f"{paths} has no object to train on: {cause}.")
        if masks and not any(
            (x.dataset.annotations.masks.present() & x.usable).any() for x in sources
        ):
            raise InputError(
                f"MODEL.MASK_ON is True, but no object in {paths} has a segmentation. Set "
                "MODEL.MASK_ON False to train on the boxes, or export the data with its masks."
            )

    def __len__(self) -> int:
        return len(self._image)

    def __getitem__(self, index: int) -> Example:
        source, image = self._sources[self._source[index]], self._image[index]
        data, side = source.dataset.annotations, self._bitmap_side
        first, end = data.first_object[image : image + 2]
        objects = first + np.flatnonzero(source.usable[first:end])
        masks, windows = np.zeros((len(objects), side, side), bool), np.zeros((len(objects), 4))
        for slot, member in enumerate(objects if side else ()):
            masks[slot], windows[slot] = data.masks.bitmap(member, data.size(image), side)
        boxes, labels = source.boxes[objects], source.labels[objects]
        return Example(source.dataset.read(image), boxes, labels, masks, windows)

    def image_id(self, index: int) -> Id:
        return self.datasets[self._source[index]].annotations.image_ids[self._image[index]]

    def names_by_id(self) -> dict[Id, str]:
        """Map category ids to names or, where data sets disagree on an id, the model's labels."""
        pairs = dict.fromkeys(
            x for dataset in self.datasets for x in dataset.annotations.categories
        )
        names = dict(list(pairs))
        return names if len(names) == len(pairs) else dict(enumerate(self.classes, 1))

    def summary(self) -> str:
        skipped = sum(map(len, self.datasets)) - len(self)
        return (
            f"{len(self)} images ({(self.object_counts == 0).sum()} without objects), "
            f"{self.object_counts.sum()} objects, {len(self.classes)} classes"
            + (
                f"; {skipped} images with only crowds or empty boxes are left out"
                if skipped
                else ""
            )
        )


def _check_boxes(data: Annotations, has_area: NDArray[np.bool_]) -> None:
    ids = [name.decode() for name in data.object_ids[~has_area]]
    if len(ids) > len(has_area) / 2:
        raise InputError(
            f"{len(ids)} of the {len(has_area)} boxes in {data.path} are empty or lie outside "
            "their image. A bbox is [x, y, width, height] in pixels; check that, and the images' "
            "sizes."
        )
    if len(has_area) and data.boxes.max() <= 1:
        raise InputError(
            f"No box in {data.path} has a coordinate above 1. They seem to be fractions of the "
            "image's size; COCO's are [x, y, width, height] in pixels. Convert them."
        )
    if ids:
        data.problems["a box is flat, inverted or outside its image, and is not trained on"] = ids
