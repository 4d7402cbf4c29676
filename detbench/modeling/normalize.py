"""Turns the loader's uint8 pixels into what the backbone was trained on."""

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...], *, bgr255: bool) -> None:
        """`mean` and `std` apply to BGR in 0-255 if `bgr255`, else to RGB in 0-1."""
        super().__init__()
        self.bgr = bgr255
        unit = 1 if bgr255 else 255
        self.register_buffer("mean", torch.tensor(mean) * unit, persistent=False)
        self.register_buffer("std", torch.tensor(std) * unit, persistent=False)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        """Take [B, H, W, 3] RGB and return [B, 3, H, W], zero beyond each image's size."""
        x = ((images.flip(-1) if self.bgr else images) - self.mean) / self.std
        return x.masked_fill(padding_mask(sizes, *x.shape[1:3])[..., None], 0).permute(0, 3, 1, 2)


def padding_mask(sizes: Tensor, height: int, width: int) -> Tensor:
    """Return [B, height, width], true beyond each of the [B, 2] sizes."""
    below = torch.arange(height, device=sizes.device) >= sizes[:, :1]
    beside = torch.arange(width, device=sizes.device) >= sizes[:, 1:]
    return below[:, :, None] | beside[:, None, :]
