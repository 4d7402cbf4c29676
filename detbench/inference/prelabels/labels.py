"""What every format of pre-labels is made from."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from detbench.inference.polygons import Polygon, outline


class Object(NamedTuple):
    name: str
    score: float
    bbox: list[float]  # xywh
    polygons: list[Polygon]  # none if the model has no masks

    @staticmethod
    def of(row: dict[str, Any]) -> "Object":
        """Convert a row of `predictions.json`. An empty mask is outlined by its box."""
        polygons: list[Polygon] = []
        if row["segmentation"]:
            x, y, width, height = row["bbox"]
            corners = [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]
            polygons = outline(row["segmentation"]) or [np.round(corners, 2)]
        return Object(row["category_name"], row["score"], row["bbox"], polygons)


class LabelledImage(NamedTuple):
    file: Path
    name: Path  # its path below the folder that holds all the images
    size: tuple[int, int]  # height, width
    objects: list[Object]


Images = Callable[[], Iterator[LabelledImage]]  # Each call reads them anew, one at a time.


class Format(Protocol):
    def claimed(self, folder: Path, names: list[Path]) -> list[Path]:
        """Return the files to claim before any work, given the images' names."""

    def write(self, folder: Path, images: Images, classes: list[str]) -> Path:
        """Write the labels, and return their file or folder."""
