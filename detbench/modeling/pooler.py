"""Cuts each RoI's features out of the pyramid level that suits its size."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from detbench.ops.boxes import area
from detbench.ops.geometry import Geometry
from detbench.ops.modes import ExecutionMode
from detbench.ops.roi_align import Pooling, Request, RoIs
from detbench.structures import Pyramid


@dataclass(frozen=True)
class Pooler:
    pooling: Pooling
    geometry: Geometry

    def __call__(
        self, pyramid: Pyramid, boxes: Tensor, images: Tensor, mode: ExecutionMode
    ) -> Tensor:
        """Pool [R, 4] boxes from the [R] images that they lie in, to [R, C, size, size]."""
        return mode.roi_align(pyramid, [self.request(boxes, images)])[0]

    def request(self, boxes: Tensor, images: Tensor) -> Request:
        scales = self.pooling.scales
        # A box of 224 px belongs to stride 16, that is level 4.
        level = (4 + (area(boxes).clamp(min=0).sqrt() / 224 + 1e-6).log2()).floor()
        level = (level + math.log2(scales[0])).clamp(0, len(scales) - 1).long()
        return RoIs(self.geometry.corners(boxes), images, level), self.pooling


class SelectedRoIs(NamedTuple):
    """The R of the [B, S] slots that a head runs on."""

    rows: Tensor  # [R] into the flattened slots
    valid: Tensor | None  # [R] bool, false for padding; None where there is none
    images: Tensor  # [R]
    boxes: Tensor  # [R, 4]

    @staticmethod
    def of(boxes: Tensor, wanted: Tensor, mode: ExecutionMode) -> "SelectedRoIs":
        rows, valid = mode.rows(wanted)
        return SelectedRoIs(rows, valid, rows // wanted.shape[1], boxes.flatten(0, 1)[rows])

    @property
    def counted(self) -> Tensor:
        return torch.ones_like(self.rows, dtype=torch.bool) if self.valid is None else self.valid
