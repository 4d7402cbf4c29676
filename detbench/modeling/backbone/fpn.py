"""The feature pyramid network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.backbone.resnet import ResNet
from detbench.modeling.layers import conv, with_norm
from detbench.norms.registry import NormFactory


class FPN(nn.Module):
    """Turns C2-C5 into P2-P6."""

    def __init__(
        self, in_channels: list[int], channels: int, *, norm: NormFactory | None, relu: bool
    ) -> None:
        super().__init__()
        for level, c_in in enumerate(in_channels, 1):
            lateral, output = conv(c_in, channels, 1), conv(channels, channels, 3)
            for name, layer in (("inner", lateral), ("layer", output)):
                block = with_norm(layer, norm)
                if relu:  # Legacy checkpoints number the convolution 0, and its norm 1.
                    block = nn.Sequential(*(list(block.children()) or [block]), nn.ReLU())
                self.add_module(f"fpn_{name}{level}", block)

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        outputs: list[Tensor] = []
        coarser = None
        for level in range(len(stages), 0, -1):
            x = getattr(self, f"fpn_inner{level}")(stages[level - 1])
            coarser = x if coarser is None else x + _upsample(coarser, x)
            outputs.insert(0, getattr(self, f"fpn_layer{level}")(coarser))
        return [*outputs, outputs[-1][:, :, ::2, ::2]]


def _upsample(x: Tensor, like: Tensor) -> Tensor:
    """Double by repeating pixels. Cropping allows sizes that do not divide by 32."""
    doubled = F.interpolate(x, scale_factor=2.0, mode="nearest").to(like.dtype)
    if not torch.compiler.is_exporting() and doubled.shape == like.shape:
        return doubled
    return doubled[:, :, : like.shape[2], : like.shape[3]]


class Backbone(nn.Module):
    def __init__(self, body: ResNet, fpn: FPN) -> None:
        super().__init__()
        self.body, self.fpn = body, fpn

    def forward(self, images: Tensor, sizes: Tensor) -> list[Tensor]:
        return self.fpn(self.body(images, sizes))
