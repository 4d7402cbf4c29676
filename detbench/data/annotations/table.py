"""The one reader of COCO annotation files, for training and scoring alike.

It repairs what has one sensible reading, records each repair, and refuses the rest.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detbench.console import log
from detbench.data.annotations.segmentations import Segmentations
from detbench.data.annotations.values import Id
from detbench.errors import some

Problems = dict[str, list[Any]]
Record = dict[str, Any]
_PER_OBJECT = ("boxes", "classes", "crowd", "areas", "object_ids", "masks", "keypoints", "fields")


class CocoRecords(NamedTuple):
    """What a reader returns: labels in COCO's layout, not yet checked."""

    path: Path  # for messages
    tree: Any  # images, annotations and categories; each `segmentation` is a place in `masks`
    masks: Segmentations


class Category(NamedTuple):
    id: Id
    name: str


@dataclass
class Annotations:
    """N images, sorted by id, and their M objects, sorted by image."""

    path: Path
    listed: dict[str, int]  # how many images and annotations the file has, usable or not
    categories: list[Category]  # in the file's order, one for each name, without a placeholder
    class_of_id: dict[Id, int]  # index into `categories`
    listed_names: list[str]  # every entry of `categories`, which is how legacy labels count
    image_ids: list[Id]  # as written in the file
    file_names: list[str]
    sizes: NDArray[np.int64]  # [N, 2] height and width; 0 where the file has none
    first_object: NDArray[np.int64]  # [N + 1]
    boxes: NDArray[np.float64]  # [M, 4] xywh, not clipped
    classes: NDArray[np.int64]  # [M] index into `categories`
    crowd: NDArray[np.bool_]  # [M]
    areas: NDArray[np.float64]  # [M]; NaN where the file has none
    object_ids: NDArray[np.bytes_]  # [M] for messages
    masks: Segmentations
    keypoints: NDArray[np.float64]  # [M, K, 3] x, y, and above 0 if labelled
    keypoint_names: list[str]
    fields: NDArray[np.float64]  # [M, F]; -1 where an annotation has none
    problems: Problems  # what was repaired or dropped, and the ids of the records

    @property
    def names(self) -> list[str]:
        return [category.name for category in self.categories]

    @property
    def image_of_object(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.sizes)), np.diff(self.first_object))

    def size(self, image: int) -> tuple[int, int]:
        return int(self.sizes[image, 0]), int(self.sizes[image, 1])

    def objects(self, image: int) -> NDArray[np.int64]:
        return np.arange(self.first_object[image], self.first_object[image + 1])

    def only(self, chosen: NDArray[np.bool_]) -> "Annotations":
        """Keep the images that an [N] mask chooses."""
        images, objects = np.flatnonzero(chosen), chosen[self.image_of_object]
        return replace(
            self,
            image_ids=[self.image_ids[i] for i in images],
            file_names=[self.file_names[i] for i in images],
            sizes=self.sizes[images],
            first_object=np.cumsum([0, *np.diff(self.first_object)[images]]),
            **{name: getattr(self, name)[objects] for name in _PER_OBJECT},
        )

    def note(self, problem: str, objects: NDArray[np.bool_]) -> None:
        """Record a problem of the objects that an [M] mask chooses, if any."""
        if objects.any():
            self.problems[problem] = [name.decode() for name in self.object_ids[objects]]

    def describe_problems(self, max_ids: int = 5) -> list[str]:
        return [f"{x} ({len(ids)}x; id {some(ids, max_ids)})." for x, ids in self.problems.items()]

    def log_problems(self) -> None:
        for problem in self.describe_problems():
            log.warning(f"{self.path}: {problem}")
