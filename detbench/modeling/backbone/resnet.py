"""ResNet and ResNeXt."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import conv, layer_then_norm, with_norm
from detbench.norms.registry import NormFactory

BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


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

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        """`sizes`, [B, 2], is how much of the output is not padding."""
        y = self.branch(x)
        if self.context is not None:
            y = self.context(y, sizes)
        return (y + self.downsample(x)).relu_()

    @abstractmethod
    def branch(self, x: Tensor) -> Tensor: ...


class BasicBlock(Block):
    def __init__(self, c_in: int, c_out: int, *, stride: int, norm: NormFactory) -> None:
        super().__init__(c_in, c_out, stride, norm)
        self.conv1, self.bn1 = conv(c_in, c_out, 3, stride=stride, bias=False), norm(c_out)
        self.conv2, self.bn2 = conv(c_out, c_out, 3, bias=False), norm(c_out)

    def branch(self, x: Tensor) -> Tensor:
        y = layer_then_norm(self.conv1, self.bn1, x).relu()
        return layer_then_norm(self.conv2, self.bn2, y)


class Bottleneck(Block):
    def __init__(
        self, c_in: int, c_out: int, *, width: int, groups: int, stride: int, norm: NormFactory
    ) -> None:
        super().__init__(c_in, c_out, stride, norm)
        self.conv1, self.bn1 = conv(c_in, width, 1, bias=False), norm(width)
        self.conv2, self.bn2 = conv(width, width, 3, groups=groups, bias=False), norm(width)
        self.conv3, self.bn3 = conv(width, c_out, 1, bias=False), norm(c_out)

    def branch(self, x: Tensor) -> Tensor:
        y = layer_then_norm(self.conv1, self.bn1, x).relu()
        y = layer_then_norm(self.conv2, self.bn2, y).relu()
        return layer_then_norm(self.conv3, self.bn3, y)


class ResNet(nn.Module):
    """Returns the output of each of its four stages, at strides 4 to 32."""

    def __init__(
        self,
        depth: int,
        *,
        stem_channels: int,
        res2_channels: int,
        groups: int,
        width_per_group: int,
        stride_in_1x1: bool,
        stem_norm: NormFactory,
        norm: NormFactory,
        frozen_parts: int,
        contexts: Sequence[Callable[[int], nn.Module] | None] = (None,) * 4,
    ) -> None:
        """Build the network.

        Args:
            frozen_parts: counts the stem and then the stages. Their statistics are frozen too.
            contexts: for each stage, what makes the context module of each block from its width.
        """
        super().__init__()
        self.frozen_parts = max(frozen_parts, 0)
        self.out_channels = [res2_channels * 2**i for i in range(4)]
        self.stem = Stem(stem_channels, stem_norm)
        c_in = stem_channels
        for i, c_out in enumerate(self.out_channels):
            stage, context = nn.ModuleList(), contexts[i]
            for position in range(BLOCKS_PER_STAGE[depth][i]):
                stride, width = 2 if i and not position else 1, groups * width_per_group * 2**i
                block: Block = (
                    Bottleneck(c_in, c_out, width=width, groups=groups, stride=stride, norm=norm)
                    if depth >= 50
                    else BasicBlock(c_in, c_out, stride=stride, norm=norm)
                )
                block.context = context(c_out) if context else None
                stage.append(block)
                c_in = c_out
            self.add_module(f"layer{i + 1}", stage)
        self.place_strides(in_1x1=stride_in_1x1)
        for part in list(self.children())[: self.frozen_parts]:
            part.requires_grad_(False).eval()

    def place_strides(self, *, in_1x1: bool) -> None:
        """Give each bottleneck's stride to its first convolution (Caffe2), or to its second."""
        for block in self.modules():
            if isinstance(block, Bottleneck):
                strides = (block.stride, block.stride), (1, 1)
                block.conv1.stride, block.conv2.stride = strides if in_1x1 else strides[::-1]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in list(self.children())[: self.frozen_parts]:
            part.eval()
        return self

    def forward(self, x: Tensor, sizes: Tensor) -> list[Tensor]:
        """Take [B, 3, H, W] images, whose sizes before padding are [B, 2]."""
        x, outputs = self.stem(x), []
        for number, stride in enumerate((4, 8, 16, 32), 1):
            unpadded = (sizes + stride - 1) // stride
            for block in getattr(self, f"layer{number}"):
                x = block(x, unpadded)
            outputs.append(x)
        return outputs
