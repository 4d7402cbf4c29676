"""Anchors, in the order of the head's outputs: level, row, column, index within the cell."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detbench.ops.boxes import sides
from detbench.ops.geometry import Geometry

_MAX_CELLS = 4096  # Identities are distinct on levels of up to this many cells a side.


class Anchors(NamedTuple):
    """The A anchors of all levels, which the images of a batch share."""

    boxes: Tensor  # [A, 4]
    ids: Tensor  # [A] from (level, index, row, column): the same on a canvas of any size


class AnchorGenerator(nn.Module):
    """Repeats each level's cell anchors over its feature map."""

    def __init__(
        self,
        strides: tuple[int, ...],
        sizes: list[tuple[float, ...]],
        aspect_ratios: tuple[float, ...],
        geometry: Geometry,
    ) -> None:
        """`strides` and `sizes` have an entry for each level."""
        super().__init__()
        self.strides = strides
        self.geometry = geometry
        self.anchors_per_cell = len(sizes[0]) * len(aspect_ratios)
        # Checkpoints hold these, in the coordinates of the geometry's own library.
        self.cell_anchors = nn.Module()
        for level, (stride, level_sizes) in enumerate(zip(strides, sizes, strict=True)):
            cell_anchors = geometry.cell_anchors(stride, level_sizes, aspect_ratios)
            self.cell_anchors.register_buffer(str(level), geometry.corners(cell_anchors))

    def shapes(self) -> Tensor:
        """Return the width and height of each kind of anchor."""
        corners = torch.cat(list(self.cell_anchors.buffers()))
        return sides(self.geometry.continuous(corners))

    def forward(self, levels: list[Tensor]) -> Anchors:
        """Return the anchors for these [B, C, H, W] feature maps."""
        device = levels[0].device
        boxes = []
        ids = []
        for level, (features, stride) in enumerate(zip(levels, self.strides, strict=True)):
            height, width = features.shape[2:]
            row = torch.arange(height, device=device)[:, None, None].expand(height, width, 1)
            column = torch.arange(width, device=device)[:, None].expand(height, width, 1)
            cell_anchors = self.geometry.continuous(getattr(self.cell_anchors, str(level)))
            stride_y = stride_x = stride
            if self.geometry.strides_from_canvas:
                stride_y = levels[0].shape[2] * self.strides[0] // height
                stride_x = levels[0].shape[3] * self.strides[0] // width
            x = column * stride_x
            y = row * stride_y
            boxes.append((torch.stack([x, y, x, y], -1) + cell_anchors).view(-1, 4))
            kind = (
                torch.arange(self.anchors_per_cell, device=device) + level * self.anchors_per_cell
            )
            ids.append(((kind * _MAX_CELLS + row) * _MAX_CELLS + column).flatten())
        return Anchors(torch.cat(boxes), torch.cat(ids))
