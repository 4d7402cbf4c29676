"""Anchors, in the order of the head's outputs: level, row, column, index within the cell."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detbench.ops.boxes import sides
from detbench.ops.geometry import Geometry

_SIDE = 4096  # Identities are distinct up to this many cells a side.


class Anchors(NamedTuple):
    boxes: Tensor  # [A, 4]
    ids: Tensor  # [A] from (level, index, row, column): the same on a canvas of any size


class AnchorGenerator(nn.Module):
    def __init__(
        self,
        strides: tuple[int, ...],
        sizes: list[tuple[float, ...]],
        ratios: tuple[float, ...],
        geometry: Geometry,
    ) -> None:
        super().__init__()
        self.strides, self.geometry = strides, geometry
        self.per_cell = len(sizes[0]) * len(ratios)
        # Checkpoints hold these, in the coordinates of the geometry's own library.
        self.cell_anchors = nn.Module()
        for level, (stride, level_sizes) in enumerate(zip(strides, sizes, strict=True)):
            cell = geometry.cell_anchors(stride, level_sizes, ratios)
            self.cell_anchors.register_buffer(str(level), geometry.corners(cell))

    def shapes(self) -> Tensor:
        """Return the width and height of each kind of anchor."""
        return sides(self.geometry.continuous(torch.cat(list(self.cell_anchors.buffers()))))

    def forward(self, levels: list[Tensor]) -> Anchors:
        boxes, ids, device = [], [], levels[0].device
        for level, (features, stride) in enumerate(zip(levels, self.strides, strict=True)):
            height, width = features.shape[2:]
            row = torch.arange(height, device=device)[:, None, None].expand(height, width, 1)
            column = torch.arange(width, device=device)[:, None].expand(height, width, 1)
            cell = self.geometry.continuous(getattr(self.cell_anchors, str(level)))
            down = across = stride
            if self.geometry.name == "torchvision":  # It spreads a level's cells over the canvas.
                canvas = [side * self.strides[0] for side in levels[0].shape[2:]]
                down, across = canvas[0] // height, canvas[1] // width
            boxes.append((torch.stack([column * across, row * down] * 2, -1) + cell).view(-1, 4))
            kind = torch.arange(self.per_cell, device=device) + level * self.per_cell
            ids.append(((kind * _SIDE + row) * _SIDE + column).flatten())
        return Anchors(torch.cat(boxes), torch.cat(ids))
