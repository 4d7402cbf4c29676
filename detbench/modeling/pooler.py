"""Cuts each RoI's features out of the pyramid level that suits its size."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from detbench.ops.boxes import area
from detbench.ops.geometry import Geometry
from detbench.ops.modes import ExecutionMode
from detbench.ops.roi_align import Pooling, PoolRequest, RoIs
from detbench.structures import FeatureMap, Pyramid

# The FPN paper's rule: a box of 224 px belongs to level 4, that is, to stride 16.
_CANONICAL_BOX_SIZE = 224
_CANONICAL_LEVEL = 4
_EPSILON = 1e-6  # keeps the logarithm finite for an empty box


@dataclass(frozen=True)
class Pooler:
    """Assigns boxes to pyramid levels, and pools them with ROIAlign."""

    pooling: Pooling
    geometry: Geometry

    def __call__(
        self, pyramid: Pyramid, boxes: Tensor, images: Tensor, mode: ExecutionMode
    ) -> Tensor:
        """Pool [R, 4] boxes from the [R] images that they lie in, to [R, C, size, size]."""
        return mode.roi_align(pyramid, [self.request(boxes, images)])[0]

    def request(self, boxes: Tensor, images: Tensor) -> PoolRequest:
        """Describe the pooling of these boxes, so that several heads can pool in one call."""
        level_index = self._assign_levels(boxes)
        return RoIs(self.geometry.corners(boxes), images, level_index), self.pooling

    def _assign_levels(self, boxes: Tensor) -> Tensor:
        """Return each box's index into the pooled levels."""
        scales = self.pooling.scales
        box_size = area(boxes).clamp(min=0).sqrt()
        level = (_CANONICAL_LEVEL + (box_size / _CANONICAL_BOX_SIZE + _EPSILON).log2()).floor()
        finest_level = -math.log2(scales[0])
        return (level - finest_level).clamp(0, len(scales) - 1).long()


def pool_map(
    features: FeatureMap,
    boxes: Tensor,
    images: Tensor,
    mode: ExecutionMode,
    *,
    size: int,
    ratio: int,
) -> Tensor:
    """Pool [R, 4] boxes of any size from one map, to [R, C, size, size]. Pixels are aligned."""
    pooling = Pooling(scales=(1 / features.stride,), size=size, ratio=ratio, aligned=True)
    rois = RoIs(boxes, images, levels=torch.zeros_like(images))
    return mode.roi_align(Pyramid.of([features.values]), [(rois, pooling)])[0]


class SelectedRoIs(NamedTuple):
    """The R RoIs that a head runs on, taken from [B, S] slots."""

    rows: Tensor  # [R] into the flattened slots
    valid: Tensor | None  # [R] bool, false for padding; None where there is none
    images: Tensor  # [R]
    boxes: Tensor  # [R, 4]

    @staticmethod
    def of(boxes: Tensor, wanted: Tensor, mode: ExecutionMode) -> "SelectedRoIs":
        """Select the `wanted` of [B, S, 4] boxes. The fast mode keeps the others as padding."""
        rows, valid = mode.select_rows(wanted)
        images = rows // wanted.shape[1]
        return SelectedRoIs(rows, valid, images, boxes.flatten(0, 1)[rows])

    @property
    def valid_mask(self) -> Tensor:
        """`valid` as a tensor, even where there is no padding."""
        if self.valid is None:
            return torch.ones_like(self.rows, dtype=torch.bool)
        return self.valid

    def pick(self, per_slot: Tensor) -> Tensor:
        """Return these RoIs' entries of a [B, S, ...] tensor, as [R, ...]."""
        return per_slot.flatten(0, 1)[self.rows]
