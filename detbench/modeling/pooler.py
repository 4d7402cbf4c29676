"""Cuts each RoI's features out of the pyramid level that suits its size."""

import math
from dataclasses import dataclass

from torch import Tensor

from detbench.ops.boxes import area
from detbench.ops.geometry import Geometry
from detbench.ops.roi_align import Pooling, RoIs
from detbench.ops.ways import Way
from detbench.structures import Pyramid


@dataclass(frozen=True)
class Pooler:
    pooling: Pooling
    geometry: Geometry

    def __call__(self, pyramid: Pyramid, boxes: Tensor, images: Tensor, way: Way) -> Tensor:
        """Pool [R, 4] boxes from the [R] images that they lie in, to [R, C, size, size]."""
        scales = self.pooling.scales
        # A box of 224 px belongs to stride 16, that is level 4.
        level = (4 + (area(boxes).clamp(min=0).sqrt() / 224 + 1e-6).log2()).floor()
        level = (level + math.log2(scales[0])).clamp(0, len(scales) - 1).long()
        rois = RoIs(self.geometry.corners(boxes), images, level)
        return way.roi_align(pyramid, rois, self.pooling)
