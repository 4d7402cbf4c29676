"""Turns the loader's uint8 pixels into what the backbone was trained on."""

import torch
from torch import Tensor, nn

from detbench.runtime.device import laid_out


class Normalize(nn.Module):
    """Orders the colour channels, subtracts the mean and divides by the standard deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...], *, bgr255: bool) -> None:
        """`mean` and `std` apply to BGR in 0-255 if `bgr255`, else to RGB in 0-1."""
        super().__init__()
        self.bgr = bgr255
        scale = 1 if bgr255 else 255
        self.register_buffer("mean", torch.tensor(mean) * scale, persistent=False)
        self.register_buffer("std", torch.tensor(std) * scale, persistent=False)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        """Take [B, H, W, 3] RGB and return [B, 3, H, W], zero beyond each image's size."""
        x = images.permute(0, 3, 1, 2)
        if self.bgr:
            x = x.flip(1)
        x = (x - self.mean[:, None, None]) / self.std[:, None, None]
        padding = padding_mask(sizes, height=x.shape[2], width=x.shape[3])
        return laid_out(x.masked_fill_(padding[:, None], 0))


def padding_mask(sizes: Tensor, *, height: int, width: int) -> Tensor:
    """Return [B, height, width], true beyond each of the [B, 2] sizes."""
    below = torch.arange(height, device=sizes.device) >= sizes[:, :1]
    beside = torch.arange(width, device=sizes.device) >= sizes[:, 1:]
    return below[:, :, None] | beside[:, None, :]
