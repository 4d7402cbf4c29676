"""`Prediction`: the objects found in one image."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detbench.data import rle
from detbench.data.images.decode import read_image
from detbench.data.images.resize import Pixels
from detbench.data.images.samples import UNSET_DEPTH
from detbench.errors import InputError
from detbench.inference.pipeline import Instance
from detbench.report.drawing import draw

_MAX_DENSE_BYTES = 2**31  # of the masks of an image that was predicted in tiles


@dataclass(frozen=True, eq=False)
class Prediction:
    """The D objects in one image, best first, in that image's pixels."""

    file: str | None  # the path as given; None for an array
    size: tuple[int, int]  # height, width
    names: list[str]  # of each object's class
    _instances: list[Instance] = field(repr=False)
    _pixels: Pixels | None = field(repr=False)  # None for a file, which `draw` reads again
    _bit_depth: int = field(default=UNSET_DEPTH, repr=False)  # with which it does so
    _tile_size: int = field(default=0, repr=False)

    def __len__(self) -> int:
        return len(self._instances)

    @property
    def boxes(self) -> NDArray[np.float32]:
        """[D, 4] x1, y1, x2, y2."""
        xywh = np.array([instance.bbox for instance in self._instances], np.float32).reshape(-1, 4)
        top_left = xywh[:, :2]
        return np.hstack([top_left, top_left + xywh[:, 2:]])

    @property
    def scores(self) -> NDArray[np.float32]:
        """[D] from 0 to 1."""
        return np.array([instance.score for instance in self._instances], np.float32)

    @property
    def labels(self) -> NDArray[np.int64]:
        """[D] from 1: label n is `Predictor.classes[n - 1]`."""
        return np.array([instance.label for instance in self._instances], np.int64)

    @property
    def masks(self) -> NDArray[np.bool_]:
        """[D, H, W], decoded at each use. A model without masks gives none."""
        encoded = [instance.segmentation for instance in self._instances]
        dense_bytes = sum(map(bool, encoded)) * self.size[0] * self.size[1]
        if self._tile_size and dense_bytes > _MAX_DENSE_BYTES:
            raise InputError(
                f"As one array, these {len(self)} masks would take {dense_bytes / 2**30:.0f} GiB. "
                "Use the RLEs in `to_json()`, which pycocotools.mask measures and decodes singly."
            )
        masks = [rle.decode(segmentation) for segmentation in encoded if segmentation]
        return np.array(masks, bool).reshape(-1, *self.size)

    @property
    def extras(self) -> dict[str, NDArray[Any]]:
        """`keypoints` as [D, K, 3] x, y and 1, and plug-in heads' outputs. Empty if D is 0."""
        if not self._instances:
            return {}
        arrays = {}
        for name in self._instances[0].extras:
            arrays[name] = np.array([instance.extras[name] for instance in self._instances])
        if "keypoints" in arrays:
            arrays["keypoints"] = arrays["keypoints"].reshape(len(self), -1, 3)
        return arrays

    def to_json(self) -> list[dict[str, Any]]:
        """Return this image's rows of `predictions.json`."""
        return [
            {
                "file": self.file,
                "category_name": name,
                "score": instance.score,
                "bbox": instance.bbox,
                "segmentation": instance.segmentation,
                **instance.extras,
            }
            for name, instance in zip(self.names, self._instances, strict=True)
        ]

    def draw(self) -> Image.Image:
        """Return the image with masks, boxes, names and scores on it."""
        pixels = self._pixels
        if pixels is None:
            assert self.file is not None
            pixels = read_image(Path(self.file), bit_depth=self._bit_depth)
        pairs = zip(self.names, self._instances, strict=True)
        marks = [instance.to_mark(name) for name, instance in pairs]
        return draw(pixels, marks, tile_size=self._tile_size)
