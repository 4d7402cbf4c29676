"""The feature pyramid network (Lin et al., 2017)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from detbench.modeling.layers import conv, with_norm
from detbench.norms.registry import NormFactory


class LastLevelP6P7(nn.Module):
    """RetinaNet's two coarsest levels, computed from C5 or from P5."""

    def __init__(self, c5_channels: int, out_channels: int, *, from_c5: bool) -> None:
        super().__init__()
        self.from_c5 = from_c5
        in_channels = c5_channels if from_c5 else out_channels
        self.p6 = conv(in_channels, out_channels, 3, stride=2)
        self.p7 = conv(out_channels, out_channels, 3, stride=2)

    def forward(self, c5: Tensor, p5: Tensor) -> list[Tensor]:
        p6 = self.p6(c5 if self.from_c5 else p5)
        return [p6, self.p7(p6.relu())]


class FPN(nn.Module):
    """Turns C2-C5 into P2-P6 or, for RetinaNet, C3-C5 into P3-P7."""

    def __init__(
        self,
        *,
        in_channels: tuple[int, ...],
        in_strides: tuple[int, ...],
        out_channels: int,
        min_stride: int,
        norm: NormFactory | None,
        relu: bool,
        top_blocks: LastLevelP6P7 | None,
    ) -> None:
        """Build a lateral and an output convolution for each input from `min_stride` on.

        Args:
            top_blocks: adds the coarsest levels. Without it, P6 is every second pixel of P5.
        """
        super().__init__()
        self.out_channels = out_channels
        self.block_names: list[tuple[str, str]] = []  # lateral and output, from fine to coarse
        for channels, stride in zip(in_channels, in_strides, strict=True):
            if stride < min_stride:
                continue
            number = round(math.log2(stride)) - 1  # Legacy checkpoints number stride 4 as 1.
            lateral_name = f"fpn_inner{number}"
            output_name = f"fpn_layer{number}"
            lateral_conv = conv(channels, out_channels, 1)
            output_conv = conv(out_channels, out_channels, 3)
            self.add_module(lateral_name, _block(lateral_conv, norm, relu=relu))
            self.add_module(output_name, _block(output_conv, norm, relu=relu))
            self.block_names.append((lateral_name, output_name))
        self.top_blocks = top_blocks

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Take the body's outputs, and return the levels. Both go from fine to coarse."""
        inputs = features[-len(self.block_names) :]
        levels: list[Tensor] = []
        top_down = None
        for index in reversed(range(len(inputs))):
            lateral_name, output_name = self.block_names[index]
            lateral = getattr(self, lateral_name)(inputs[index])
            top_down = lateral if top_down is None else _add_upsampled(lateral, top_down)
            levels.insert(0, getattr(self, output_name)(top_down))
        if self.top_blocks is None:
            return [*levels, levels[-1][:, :, ::2, ::2]]
        return levels + self.top_blocks(features[-1], levels[-1])


def _block(layer: nn.Conv2d, norm: NormFactory | None, *, relu: bool) -> nn.Module:
    block = with_norm(layer, norm)
    if not relu:
        return block
    # One flat sequence, since legacy checkpoints number the convolution 0 and its norm 1.
    layers = [layer] if norm is None else list(block.children())
    return nn.Sequential(*layers, nn.ReLU())


def _add_upsampled(x: Tensor, coarser: Tensor) -> Tensor:
    """Add each coarser pixel to the 2x2 that it covers. Sizes need not divide by 32."""
    height, width = coarser.shape[2:]
    if not torch.compiler.is_dynamo_compiling() or x.shape[2:] != (2 * height, 2 * width):
        upsampled = F.interpolate(coarser, scale_factor=2.0, mode="nearest").to(x.dtype)
        if not _surely_equal(upsampled.shape, x.shape):
            upsampled = upsampled[:, :, : x.shape[2], : x.shape[3]]
        return x + upsampled
    # The gradient of a broadcast is a sum. That of `interpolate` compiles to a scatter, which
    # takes nearly twice as long on a CPU.
    blocks = x.permute(0, 2, 3, 1).unflatten(2, (width, 2)).unflatten(1, (height, 2))
    blocks = blocks + coarser.permute(0, 2, 3, 1)[:, :, None, :, None]
    return blocks.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _surely_equal(first: torch.Size, second: torch.Size) -> bool:
    """Compare two shapes. In an export, they must be equal for an image of any size."""
    if torch.compiler.is_exporting():
        return statically_known_true(sym_eq(first, second))
    return first == second
