"""The images and objects that a run trains on, from one data set or several."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from detbench.data.annotations.box_checks import usable_boxes
from detbench.data.annotations.keypoints import COCO_KEYPOINTS, mirror_order
from detbench.data.annotations.values import Id
from detbench.data.dataset import Dataset
from detbench.data.images.resize import Pixels
from detbench.errors import InputError, some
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
    keypoints: NDArray[np.float32]  # [G, K, 3]
    fields: NDArray[np.float64]  # [G, F]


class _Source:
    """One data set's trainable objects: no crowds, and boxes that have an area when clipped."""

    def __init__(
        self, dataset: Dataset, classes: list[str], geometry: Geometry, keypoints: int
    ) -> None:
        self.dataset, data = dataset, dataset.annotations
        owner, xywh = data.image_of_object, torch.from_numpy(data.boxes).float()
        boxes = torch.cat([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], 1)
        boxes = geometry.clip(boxes, torch.from_numpy(data.sizes[owner]))
        label = {name: number for number, name in enumerate(classes, 1)}
        self.labels = np.array([label.get(name, 0) for name in data.names])[data.classes]
        self.boxes = boxes.numpy()
        self.usable = usable_boxes(data) & ~data.crowd & (self.labels > 0)
        # maskrcnn-benchmark drops these as slips. Where they are the rule, they are meant.
        thin = self.usable & (sides(boxes) <= geometry.inset).any(1).numpy()
        if thin.sum() <= self.usable.sum() / 2:
            data.note("a box is at most a pixel wide or high, and is not trained on", thin)
            self.usable &= ~thin
        self.counts = np.bincount(owner[self.usable], minlength=len(dataset))
        # An image without annotations is background. One that lost all of its own is not.
        wanted = (self.counts > 0) | (np.diff(data.first_object) == 0)
        self.keypoints = data.keypoints[:, :keypoints]
        if self.keypoints.shape[1] < keypoints:
            self.keypoints = np.zeros((len(owner), keypoints, 3))
        # COCO's person files list every image, and the published schedules are for these only.
        labelled = np.bincount(owner, (self.keypoints[..., 2] > 0).sum(1), len(dataset))
        if keypoints == len(COCO_KEYPOINTS) and (labelled >= 10).any():
            wanted &= labelled >= 10
        self.images, self.usable = np.flatnonzero(wanted), self.usable & wanted[owner]


class TrainingSet:
    def __init__(
        self,
        datasets: list[Dataset],
        classes: list[str],
        geometry: Geometry,
        *,
        masks: bool,
        keypoints: bool = False,
    ) -> None:
        self.datasets, self.classes = datasets, classes
        self.geometry = geometry
        self._bitmap_side = BITMAP_SIDE if masks else 0
        lists = {tuple(x.annotations.keypoint_names) for x in datasets if keypoints} - {()}
        if len(lists) > 1:
            raise InputError(
                f"The data sets have different keypoints: {some(lists)}. Make them alike."
            )
        self._wants_keypoints, self.keypoint_names = keypoints, list(next(iter(lists), ()))
        self.mirror = mirror_order(self.keypoint_names)
        sources = [_Source(x, classes, geometry, len(self.mirror)) for x in datasets]
        self._sources = sources
        self._source = np.concatenate([np.full(len(x.images), i) for i, x in enumerate(sources)])
        self._image = np.concatenate([x.images for x in sources])
        self.sizes = np.concatenate([x.dataset.annotations.sizes[x.images] for x in sources])
        self.object_counts = np.concatenate([x.counts[x.images] for x in sources])

    def check(self) -> None:
        """Refuse data from which the model could learn nothing."""
        files = [dataset.annotations for dataset in self.datasets]
        paths, masks = ", ".join(str(x.path) for x in files), [x.masks.present() for x in files]
        if self._wants_keypoints and not any(x.keypoints.any() for x in self._sources):
            raise InputError(
                f"MODEL.KEYPOINT_ON is True, but no object in {paths} has keypoints. Use a file "
                "that has them, or set MODEL.KEYPOINT_ON False."
            )
        no_masks = self._bitmap_side and not any(
            (own & source.usable).any() for own, source in zip(masks, self._sources, strict=True)
        )
        if self.object_counts.any() and not no_masks:
            return
        crowds = sum(int(x.crowd.sum()) for x in files)
        if crowds and (any(x.any() for x in masks) or not self.object_counts.any()):
            raise InputError(
                f"All {'masks' if no_masks else 'objects'} in {paths} are flagged as crowds "
                f"({crowds} with iscrowd), which are never trained on. If they are single objects, "
                "as CVAT's brush masks are, set DATASETS.CROWDS_AS_OBJECTS True."
            )
        if not self.object_counts.any():
            raise InputError(f"{paths} has no object to train on: label some.")
        raise InputError(
            f"MODEL.MASK_ON is True, but no object in {paths} has a segmentation. Set "
            "MODEL.MASK_ON False to train on the boxes, or export the data with its masks."
        )

    def __len__(self) -> int:
        return len(self._image)

    def __getitem__(self, index: int) -> Example:
        source, image = self._sources[self._source[index]], self._image[index]
        data, side = source.dataset.annotations, self._bitmap_side
        objects = data.objects(image)[source.usable[data.objects(image)]]
        masks, windows = np.zeros((len(objects), side, side), bool), np.zeros((len(objects), 4))
        for slot, member in enumerate(objects if side else ()):
            masks[slot], windows[slot] = data.masks.bitmap(member, side)
        boxes, labels = source.boxes[objects], source.labels[objects]
        rest = source.keypoints[objects].astype(np.float32), data.fields[objects]
        return Example(source.dataset.read(image), boxes, labels, masks, windows, *rest)

    def object_sides(self) -> NDArray[np.float32]:
        """Return the width and height of every object, image by image."""
        boxes = np.concatenate([x.boxes[x.usable] for x in self._sources])
        return boxes[:, 2:] - boxes[:, :2]

    def image_id(self, index: int) -> Id:
        return self.datasets[self._source[index]].annotations.image_ids[self._image[index]]

    def names_by_id(self) -> dict[Id, str]:
        """Map category ids to names or, where data sets disagree on an id, the model's labels."""
        pairs = dict.fromkeys(x for own in self.datasets for x in own.annotations.categories)
        names = dict(list(pairs))
        return names if len(names) == len(pairs) else dict(enumerate(self.classes, 1))

    def summary(self) -> str:
        skipped = sum(map(len, self.datasets)) - len(self)
        few = ", or under 10 keypoints," * (len(self.mirror) == len(COCO_KEYPOINTS))
        left_out = f"; {skipped} images with only crowds or empty boxes{few} are left out"
        return (
            f"{len(self)} images ({(self.object_counts == 0).sum()} without objects), "
            f"{self.object_counts.sum()} objects, {len(self.classes)} classes"
            + left_out
            * (skipped > 0)
        )
