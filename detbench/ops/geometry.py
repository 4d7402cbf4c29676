"""The pixel conventions in which detection libraries differ."""

from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from detbench.runtime.precision import widest_float


class AnchorRounding(Enum):
    """What a library rounds to whole pixels when it shapes an anchor."""

    NONE = auto()
    HALF_SIDES = auto()  # half the width and half the height of the finished anchor
    BASE_ANCHOR = auto()  # the sides of an anchor as large as one cell, which is then scaled up


@dataclass(frozen=True)
class Geometry:
    """How a library's continuous xyxy boxes meet the pixel grid.

    maskrcnn-benchmark names a box by its last pixel, one less than our far corner, and adds 1
    back for areas, IoU, NMS and box coding. Those need no special case here. It does not add it
    when it rescales, pools, crops or pastes, and `inset` reproduces that.
    """

    inset: float  # how far short of the far corner the library's own coordinates end
    aligned: bool  # ROIAlign and mask pasting put pixel centres at 0.5 and round nothing
    anchor_rounding: AnchorRounding
    anchor_offset: float  # from a cell's corner to the centre of its anchors, in strides
    anchors_by_size: bool  # A cell's anchors are ordered by size first, not by aspect ratio.
    strides_from_canvas: bool  # Anchors are spaced by the canvas's size over the level's.
    min_side_before_nms: float | None  # Thinner candidates are dropped before the final NMS.
    drops_empty_after_nms: bool  # An empty box takes up a place among the detections, then goes.

    def corners(self, boxes: Tensor) -> Tensor:
        """Convert [..., 4] continuous boxes to the library's own coordinates."""
        return torch.cat([boxes[..., :2], boxes[..., 2:] - self.inset], -1)

    def continuous(self, corners: Tensor) -> Tensor:
        """Convert [..., 4] boxes in the library's own coordinates to continuous ones."""
        return torch.cat([corners[..., :2], corners[..., 2:] + self.inset], -1)

    def clip(self, boxes: Tensor, size: Tensor) -> Tensor:
        """Clip boxes to an image whose height and width, [..., 2], broadcast against them."""
        limit = size.flip(-1).to(boxes.dtype)
        top_left = boxes[..., :2].clamp(min=0).minimum(limit - self.inset)
        bottom_right = boxes[..., 2:].clamp(min=self.inset).minimum(limit)
        return torch.cat([top_left, bottom_right], -1)

    def rescale(self, boxes: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Scale boxes with their images, from the `old` [..., 2] height and width to the `new`."""
        scale = new.to(widest_float(new.device)) / old
        scale_xy = scale.flip(-1).to(boxes.dtype)
        return self.continuous(self.corners(boxes) * torch.cat([scale_xy, scale_xy], -1))

    def cell_anchors(
        self, stride: int, sizes: tuple[float, ...], ratios: tuple[float, ...]
    ) -> Tensor:
        """Return the anchors of a level's first cell, [sizes * ratios, 4], in channel order."""
        half_sides = self._anchor_half_sides(stride, sizes, ratios)
        if self.anchors_by_size:
            half_sides = half_sides.transpose(0, 1)
        centre = stride * self.anchor_offset
        anchors = centre + torch.cat([-half_sides, half_sides], -1)
        return anchors.flatten(0, 1).float()

    def _anchor_half_sides(
        self, stride: int, sizes: tuple[float, ...], ratios: tuple[float, ...]
    ) -> Tensor:
        """Return half of each anchor's width and height, [ratios, sizes, 2]."""
        size = torch.tensor(sizes, dtype=torch.float64)[None, :, None]
        ratio = torch.tensor(ratios, dtype=torch.float64)[:, None, None]
        if self.anchor_rounding is AnchorRounding.BASE_ANCHOR:
            base_width = (stride / ratio.sqrt()).round()
            base_height = (base_width * ratio).round()
            return torch.cat([base_width, base_height], -1) * size / stride / 2
        half_sides = size * torch.cat([ratio.rsqrt(), ratio.sqrt()], -1) / 2
        if self.anchor_rounding is AnchorRounding.HALF_SIDES:
            return half_sides.round()
        return half_sides


GEOMETRIES = {
    # maskrcnn-benchmark and Detectron
    "legacy": Geometry(
        inset=1.0,
        aligned=False,
        anchor_rounding=AnchorRounding.BASE_ANCHOR,
        anchor_offset=0.5,
        anchors_by_size=False,
        strides_from_canvas=False,
        min_side_before_nms=None,
        drops_empty_after_nms=False,
    ),
    # detectron2
    "aligned": Geometry(
        inset=0.0,
        aligned=True,
        anchor_rounding=AnchorRounding.NONE,
        anchor_offset=0.0,
        anchors_by_size=True,
        strides_from_canvas=False,
        min_side_before_nms=None,
        drops_empty_after_nms=True,
    ),
    "torchvision": Geometry(
        inset=0.0,
        aligned=False,
        anchor_rounding=AnchorRounding.HALF_SIDES,
        anchor_offset=0.0,
        anchors_by_size=False,
        strides_from_canvas=True,
        min_side_before_nms=1e-2,
        drops_empty_after_nms=False,
    ),
}
"""The choices of `MODEL.GEOMETRY`."""
