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
from detbench.inference.pipeline import Instance
from detbench.report.drawing import draw


@dataclass(frozen=True, eq=False)
class Prediction:
    """The D objects in one image, best first, in that image's pixels."""

    file: str | None  # the path as given; None for an array
    size: tuple[int, int]  # height, width
    names: list[str]  # of each object's class
    _instances: list[Instance] = field(repr=False)
    _pixels: Pixels | None = field(repr=False)  # A file is read again when it is drawn.

    def __len__(self) -> int:
        return len(self._instances)

    @property
    def boxes(self) -> NDArray[np.float32]:
        """[D, 4] x1, y1, x2, y2."""
        xywh = np.array([x.bbox for x in self._instances], np.float32).reshape(-1, 4)
        return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])

    @property
    def scores(self) -> NDArray[np.float32]:
        return np.array([x.score for x in self._instances], np.float32)

    @property
    def labels(self) -> NDArray[np.int64]:
        """[D] from 1: label n is `Predictor.classes[n - 1]`."""
        return np.array([x.label for x in self._instances], np.int64)

    @property
    def masks(self) -> NDArray[np.bool_]:
        """[D, H, W], decoded at each use. A model without masks gives none."""
        masks = [rle.decode(x.segmentation) for x in self._instances if x.segmentation]
        return np.array(masks, bool).reshape(-1, *self.size)

    @property
    def extras(self) -> dict[str, NDArray[Any]]:
        """`keypoints` as [D, K, 3] x, y and 1, and what plug-ins' heads say. Empty if D is 0."""
        names = self._instances[0].extras if self._instances else ()
        arrays = {name: np.array([x.extras[name] for x in self._instances]) for name in names}
        return {k: x.reshape(len(x), -1, 3) if k == "keypoints" else x for k, x in arrays.items()}

    def to_json(self) -> list[dict[str, Any]]:
        """Return this image's rows of `predictions.json`."""
        return [
            {"file": self.file, "category_name": name, "score": x.score, "bbox": x.bbox}
            | {"segmentation": x.segmentation, **x.extras}
            for name, x in zip(self.names, self._instances, strict=True)
        ]

    def draw(self) -> Image.Image:
        """Return the image with masks, boxes, names and scores on it."""
        pixels = read_image(Path(self.file or "")) if self._pixels is None else self._pixels
        pairs = zip(self.names, self._instances, strict=True)
        return draw(pixels, [instance.mark(name) for name, instance in pairs])
