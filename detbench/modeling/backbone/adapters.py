"""What stands between a timm body and the FPN. Pretrained files have no weights for it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.backbone.timm.architecture import LEVEL_STRIDES, TOKEN_STRIDE
from detbench.modeling.layers import conv
from detbench.runtime.device import laid_out

_GROUPS = 8
_STEM_WIDTHS = (16, 32, 64)  # at strides 2, 4 and 8


class Adapter(nn.Module):
    """Maps the images and the body's outputs to feature maps at strides 4, 8, 16 and 32."""

    strides = LEVEL_STRIDES
    out_channels: tuple[int, ...]


class LevelNorms(Adapter):
    """Normalises each level's pixels. A ConvNeXt's or a Swin's can be in the thousands."""

    def __init__(self, channels: tuple[int, ...]) -> None:
        super().__init__()
        self.out_channels = channels
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in channels)

    def forward(self, images: Tensor, features: list[Tensor]) -> list[Tensor]:
        return [
            norm(level.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for norm, level in zip(self.norms, features, strict=True)
        ]


class ViTPyramid(Adapter):
    """Mixes a plain ViT's tokens for each level, and adds the detail that its patches lose.

    That detail comes from a small convolutional stem, at strides 4 and 8.
    """

    def __init__(self, token_channels: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.out_channels = (width + _STEM_WIDTHS[1], width + _STEM_WIDTHS[2], width, width)
        self.mixers = nn.ModuleList(
            nn.Sequential(conv(sum(token_channels), width, 1, bias=False), nn.GroupNorm(1, width))
            for _ in self.strides
        )
        half, quarter, eighth = _STEM_WIDTHS
        self.stem = nn.ModuleList(
            [
                nn.Sequential(halving(3, half), halving(half, quarter)),
                halving(quarter, eighth),
            ]
        )

    def forward(self, images: Tensor, features: list[Tensor]) -> list[Tensor]:
        tokens = laid_out(torch.cat(features, 1))
        levels = [
            _resized(mixer(tokens), TOKEN_STRIDE / stride)
            for mixer, stride in zip(self.mixers, self.strides, strict=True)
        ]
        detail = images
        for index, layer in enumerate(self.stem):
            detail = layer(detail)
            levels[index] = torch.cat([levels[index], detail], 1)
        return levels


def halving(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        conv(in_channels, out_channels, 3, stride=2, bias=False),
        nn.GroupNorm(_GROUPS, out_channels),
        nn.ReLU(),
    )


def _resized(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else F.interpolate(x, scale_factor=factor, mode="bilinear")
