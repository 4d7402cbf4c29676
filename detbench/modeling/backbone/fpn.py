"""The feature pyramid network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import conv, with_norm
from detbench.norms.registry import NormFactory


class FPN(nn.Module):
    """Turns C2-C5 into P2-P6 or, with RetinaNet's `top`, C3-C5 into P3-P7."""

    def __init__(
        self,
        in_channels: list[int],
        channels: int,
        *,
        norm: NormFactory | None,
        relu: bool,
        top: "P6P7 | None",
    ) -> None:
        super().__init__()
        self.levels = list(range(2 if top else 1, len(in_channels) + 1))
        for level in self.levels:
            lateral, output = conv(in_channels[level - 1], channels, 1), conv(channels, channels, 3)
            for name, layer in (("inner", lateral), ("layer", output)):
                block = with_norm(layer, norm)
                if relu:  # Legacy checkpoints number the convolution 0, and its norm 1.
                    block = nn.Sequential(*(list(block.children()) or [block]), nn.ReLU())
                self.add_module(f"fpn_{name}{level}", block)
        self.top_blocks = top

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        outputs: list[Tensor] = []
        coarser = None
        for level in reversed(self.levels):
            x = getattr(self, f"fpn_inner{level}")(stages[level - 1])
            coarser = x if coarser is None else _add_doubled(x, coarser)
            outputs.insert(0, getattr(self, f"fpn_layer{level}")(coarser))
        if self.top_blocks is None:
            return [*outputs, outputs[-1][:, :, ::2, ::2]]
        return outputs + self.top_blocks(stages[-1], outputs[-1])


class P6P7(nn.Module):
    def __init__(self, c5_channels: int, channels: int, *, from_c5: bool) -> None:
        super().__init__()
        self.p6 = conv(c5_channels if from_c5 else channels, channels, 3, stride=2)
        self.p7, self.from_c5 = conv(channels, channels, 3, stride=2), from_c5

    def forward(self, c5: Tensor, p5: Tensor) -> list[Tensor]:
        p6 = self.p6(c5 if self.from_c5 else p5)
        return [p6, self.p7(p6.relu())]


def _add_doubled(x: Tensor, coarser: Tensor) -> Tensor:
    """Add each coarser pixel to the 2x2 that it covers. Sizes need not divide by 32."""
    height, width = coarser.shape[2:]
    if not torch.compiler.is_dynamo_compiling() or x.shape[2:] != (2 * height, 2 * width):
        doubled = F.interpolate(coarser, scale_factor=2.0, mode="nearest").to(x.dtype)
        if torch.compiler.is_exporting() or doubled.shape != x.shape:
            doubled = doubled[:, :, : x.shape[2], : x.shape[3]]
        return x + doubled
    # The gradient of a broadcast is a sum. That of `interpolate` compiles to a scatter, which
    # takes nearly twice as long on a CPU.
    blocks = x.permute(0, 2, 3, 1).unflatten(2, (width, 2)).unflatten(1, (height, 2))
    blocks = blocks + coarser.permute(0, 2, 3, 1)[:, :, None, :, None]
    return blocks.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
