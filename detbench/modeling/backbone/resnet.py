"""ResNet and ResNeXt."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import conv, layer_then_norm, with_norm
from detbench.norms.registry import NormFactory

Maker = Callable[..., nn.Module]
BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}  # of two convolutions
BLOCKS_PER_STAGE |= {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}  # of three


class Stem(nn.Module):
    def __init__(self, channels: int, norm: NormFactory) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(3, channels, 7, stride=2, bias=False), norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling first gives the same values, and leaves the ReLU a quarter of the pixels.
        return F.max_pool2d(layer_then_norm(self.conv1, self.bn1, x), 3, 2, 1).relu()


class Block(nn.Module):
    """A residual block: a subclass computes the branch."""

    def __init__(self, c_in: int, c_out: int, stride: int, norm: NormFactory) -> None:
        super().__init__()
        self.stride = stride
        self.downsample: nn.Module = nn.Identity()
        if c_in != c_out or stride != 1:
            self.downsample = with_norm(conv(c_in, c_out, 1, stride=stride), norm)
        self.context: nn.Module | None = None

    def forward(self, x: Tensor, sizes: Tensor | None = None) -> Tensor:
        """`sizes`, [B, 2], is how much of the output is not padding."""
        y = self.branch(x)
        if self.context is not None:
            y = self.context(y, sizes)
        return (y + self.downsample(x)).relu_()

    @abstractmethod
    def branch(self, x: Tensor) -> Tensor: ...


class BasicBlock(Block):
    def __init__(
        self, c_in: int, c_out: int, *, stride: int, wide: Maker, norm: NormFactory
    ) -> None:
        super().__init__(c_in, c_out, stride, norm)
        self.conv1, self.bn1 = conv(c_in, c_out, 3, stride=stride, bias=False), norm(c_out)
        self.conv2, self.bn2 = wide(c_out, c_out, 3, bias=False), norm(c_out)

    def branch(self, x: Tensor) -> Tensor:
        y = layer_then_norm(self.conv1, self.bn1, x).relu()
        return layer_then_norm(self.conv2, self.bn2, y)


class Bottleneck(Block):
    def __init__(
        self, c_in: int, c_out: int, *, width: int, stride: int, wide: Maker, norm: NormFactory
    ) -> None:
        super().__init__(c_in, c_out, stride, norm)
        self.conv1, self.bn1 = conv(c_in, width, 1, bias=False), norm(width)
        self.conv2, self.bn2 = wide(width, width, 3, bias=False), norm(width)
        self.conv3, self.bn3 = conv(width, c_out, 1, bias=False), norm(c_out)

    def branch(self, x: Tensor) -> Tensor:
        y = layer_then_norm(self.conv1, self.bn1, x).relu()
        y = layer_then_norm(self.conv2, self.bn2, y).relu()
        return layer_then_norm(self.conv3, self.bn3, y)


def place_strides(model: nn.Module, *, in_1x1: bool) -> None:
    """Give each bottleneck's stride to its first convolution (Caffe2), or to its second."""
    for block in (x for x in model.modules() if isinstance(x, Bottleneck)):
        for layer, strided in ((block.conv1, in_1x1), (block.conv2, not in_1x1)):
            for inner in (x for x in layer.modules() if isinstance(x, nn.Conv2d)):
                inner.stride = (block.stride, block.stride) if strided else (1, 1)


@dataclass(frozen=True)
class Layout:
    """The shape of a ResNet's four stages."""

    depth: int
    stem_channels: int
    res2_channels: int
    groups: int
    width_per_group: int

    def stage(
        self, index: int, norm: NormFactory, wide: Maker, context: Maker | None, stride: int
    ) -> nn.Sequential:
        """`wide` makes each block's main 3x3 convolution, and `context` what follows its branch."""
        c_out, stage = self.res2_channels * 2**index, nn.Sequential()
        c_in = c_out // 2 if index else self.stem_channels
        width, wide = (
            self.groups * self.width_per_group * 2**index,
            partial(wide, groups=self.groups),
        )
        kind = partial(Bottleneck, width=width) if self.depth >= 50 else BasicBlock
        for _ in range(BLOCKS_PER_STAGE[self.depth][index]):
            block = kind(c_in, c_out, stride=stride, wide=wide, norm=norm)
            block.context = context(c_out) if context else None
            stage.append(block)
            c_in, stride = c_out, 1
        return stage


class ResNet(nn.Module):
    """Returns the output of each of its stages, at strides 4, 8 and so on."""

    def __init__(
        self,
        layout: Layout,
        stages: Sequence[tuple[Maker, Maker | None]],
        *,
        stem_norm: NormFactory,
        norm: NormFactory,
        frozen_parts: int,
    ) -> None:
        """Build the network.

        Args:
            stages: for each, the `wide` and `context` of `Layout.stage`.
            frozen_parts: counts the stem and then the stages. Their statistics are frozen too.
        """
        super().__init__()
        self.frozen_parts = max(frozen_parts, 0)
        self.out_channels = [layout.res2_channels * 2**i for i in range(len(stages))]
        self.stem = Stem(layout.stem_channels, stem_norm)
        for i, makers in enumerate(stages):
            self.add_module(f"layer{i + 1}", layout.stage(i, norm, *makers, stride=2 if i else 1))
        for part in list(self.children())[: self.frozen_parts]:
            part.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in list(self.children())[: self.frozen_parts]:
            part.eval()
        return self

    def forward(self, x: Tensor, sizes: Tensor) -> list[Tensor]:
        """Take [B, 3, H, W] images, whose sizes before padding are [B, 2]."""
        x, outputs = self.stem(x), []
        for number in range(1, len(self.out_channels) + 1):
            stride = 2 * 2**number
            unpadded = (sizes + stride - 1) // stride
            for block in getattr(self, f"layer{number}"):
                x = block(x, unpadded)
            outputs.append(x)
        return outputs


class Res5(nn.Module):
    """The last stage, run on RoIs as the C4 models' heads do. Dilation replaces its stride."""

    def __init__(self, layout: Layout, norm: NormFactory, *, dilation: int) -> None:
        super().__init__()
        stride = 1 if dilation > 1 else 2
        stage = layout.stage(3, norm, partial(conv, dilation=dilation), None, stride)
        self.head, self.out_channels = nn.ModuleDict({"layer4": stage}), layout.res2_channels * 8

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        return self.head["layer4"](x)
