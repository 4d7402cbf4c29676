"""The pixel conventions in which detection libraries differ."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Geometry:
    """How a library's continuous xyxy boxes meet the pixel grid.

    maskrcnn-benchmark names a box by its last pixel, one less than our far corner, and adds 1
    back for areas, IoU, NMS and box coding. Those need no special case here. It does not add it
    when it rescales, pools, crops or pastes, and `inset` reproduces that.
    """

    name: str
    inset: float  # how far short of the far corner the library's own coordinates end
    aligned: bool  # ROIAlign and mask pasting put pixel centres at 0.5 and round nothing

    def corners(self, boxes: Tensor) -> Tensor:
        """Convert [..., 4] continuous boxes to the library's own coordinates."""
        return torch.cat([boxes[..., :2], boxes[..., 2:] - self.inset], -1)

    def continuous(self, corners: Tensor) -> Tensor:
        return torch.cat([corners[..., :2], corners[..., 2:] + self.inset], -1)

    def clip(self, boxes: Tensor, size: Tensor) -> Tensor:
        """Clip boxes to an image whose height and width, [..., 2], broadcast against them."""
        limit = size.flip(-1).to(boxes.dtype)
        near = boxes[..., :2].clamp(min=0).minimum(limit - self.inset)
        far = boxes[..., 2:].clamp(min=self.inset).minimum(limit)
        return torch.cat([near, far], -1)

    def rescale(self, boxes: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Move boxes from images of one [..., 2] height and width to the same images at another."""
        ratio = (new.double() / old).flip(-1).to(boxes.dtype)
        return self.continuous(self.corners(boxes) * torch.cat([ratio, ratio], -1))

    def cell_anchors(
        self, stride: int, sizes: tuple[float, ...], ratios: tuple[float, ...]
    ) -> Tensor:
        """Return the anchors of a level's first cell, [sizes * ratios, 4], in channel order."""
        size = torch.tensor(sizes, dtype=torch.float64)[None, :, None]
        ratio = torch.tensor(ratios, dtype=torch.float64)[:, None, None]
        half = size * torch.cat([ratio.rsqrt(), ratio.sqrt()], -1) / 2  # [ratio, size, 2]
        centre = 0.0
        if self.name == "legacy":
            width = (stride / ratio.sqrt()).round()
            half = torch.cat([width, (width * ratio).round()], -1) * size / stride / 2
            centre = stride / 2
        elif self.name == "torchvision":
            half = half.round()
        else:
            half = half.transpose(0, 1)
        return (centre + torch.cat([-half, half], -1)).flatten(0, 1).float()


GEOMETRIES = {
    geometry.name: geometry
    for geometry in (
        Geometry("legacy", inset=1.0, aligned=False),
        Geometry("aligned", inset=0.0, aligned=True),
        Geometry("torchvision", inset=0.0, aligned=False),
    )
}
