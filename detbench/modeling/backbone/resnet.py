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

BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
STAGE_STRIDES = (4, 8, 16, 32)
_MIN_BOTTLENECK_DEPTH = 50  # Shallower networks have basic blocks.
_RES5_INDEX = 3

ConvFactory = Callable[..., nn.Module]
"""Takes the arguments of `layers.conv`."""


@dataclass(frozen=True)
class ResNetShape:
    """A ResNet's depth and widths. The widths double with each stage."""

    depth: int
    stem_channels: int
    res2_channels: int
    groups: int
    width_per_group: int

    def out_channels(self, stage_index: int) -> int:
        return self.res2_channels * 2**stage_index

    def bottleneck_channels(self, stage_index: int) -> int:
        return self.groups * self.width_per_group * 2**stage_index


@dataclass(frozen=True)
class StageLayers:
    """Makes the layers in which one stage's blocks may differ from another's."""

    make_conv: ConvFactory  # a block's second convolution: plain, dilated or deformable
    make_context: Callable[[int], nn.Module] | None = None  # what follows a block's branch


class Stem(nn.Module):
    """The first convolution and the max pooling, which reach stride 4."""

    def __init__(self, out_channels: int, norm: NormFactory) -> None:
        super().__init__()
        self.conv1 = conv(3, out_channels, 7, stride=2, bias=False)
        self.bn1 = norm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = layer_then_norm(self.conv1, self.bn1, x)
        # Pooling first gives the same values, and leaves the ReLU a quarter of the pixels.
        return F.max_pool2d(x, kernel_size=3, stride=2, padding=1).relu()


class ResidualBlock(nn.Module):
    """Adds a shortcut to the branch that a subclass computes."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, norm: NormFactory) -> None:
        super().__init__()
        self.stride = stride
        self.downsample: nn.Module | None = None
        if in_channels != out_channels or stride != 1:
            self.downsample = with_norm(conv(in_channels, out_channels, 1, stride=stride), norm)
        # Set after construction, so that its parameters come after those of the branch.
        self.context: nn.Module | None = None

    def forward(self, x: Tensor, sizes: Tensor | None = None) -> Tensor:
        """Run the block. A context block needs `sizes`: the output's [B, 2] without padding."""
        y = self.branch(x)
        if self.context is not None:
            y = self.context(y, sizes)
        shortcut = x if self.downsample is None else self.downsample(x)
        return (y + shortcut).relu_()

    @abstractmethod
    def branch(self, x: Tensor) -> Tensor: ...


class BasicBlock(ResidualBlock):
    """A block of two 3x3 convolutions."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        stride: int,
        make_conv: ConvFactory,
        norm: NormFactory,
    ) -> None:
        super().__init__(in_channels, out_channels, stride, norm)
        self.conv1 = conv(in_channels, out_channels, 3, stride=stride, bias=False)
        self.bn1 = norm(out_channels)
        self.conv2 = make_conv(out_channels, out_channels, 3, bias=False)
        self.bn2 = norm(out_channels)

    def branch(self, x: Tensor) -> Tensor:
        y = layer_then_norm(self.conv1, self.bn1, x).relu()
        return layer_then_norm(self.conv2, self.bn2, y)


class Bottleneck(ResidualBlock):
    """A block of a 1x1, a 3x3 and a 1x1 convolution. `place_strides` gives one its stride."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        bottleneck_channels: int,
        stride: int,
        make_conv: ConvFactory,
        norm: NormFactory,
    ) -> None:
        super().__init__(in_channels, out_channels, stride, norm)
        self.conv1 = conv(in_channels, bottleneck_channels, 1, bias=False)
        self.bn1 = norm(bottleneck_channels)
        self.conv2 = make_conv(bottleneck_channels, bottleneck_channels, 3, bias=False)
        self.bn2 = norm(bottleneck_channels)
        self.conv3 = conv(bottleneck_channels, out_channels, 1, bias=False)
        self.bn3 = norm(out_channels)

    def branch(self, x: Tensor) -> Tensor:
        y = layer_then_norm(self.conv1, self.bn1, x).relu()
        y = layer_then_norm(self.conv2, self.bn2, y).relu()
        return layer_then_norm(self.conv3, self.bn3, y)


def place_strides(model: nn.Module, *, in_1x1: bool) -> None:
    """Give each bottleneck's stride to its first convolution (Caffe2), or to its second."""
    for block in model.modules():
        if isinstance(block, Bottleneck):
            _set_stride(block.conv1, block.stride if in_1x1 else 1)
            _set_stride(block.conv2, 1 if in_1x1 else block.stride)


def _set_stride(layer: nn.Module, stride: int) -> None:
    """Set the stride of a convolution, or of the two inside a deformable one."""
    for module in layer.modules():
        if isinstance(module, nn.Conv2d):
            module.stride = (stride, stride)


def _make_stage(
    shape: ResNetShape, index: int, layers: StageLayers, norm: NormFactory, *, first_stride: int
) -> nn.Sequential:
    """Make the blocks of the stage `index`, which is 0 for res2."""
    make_block: Callable[..., ResidualBlock] = BasicBlock
    if shape.depth >= _MIN_BOTTLENECK_DEPTH:
        make_block = partial(Bottleneck, bottleneck_channels=shape.bottleneck_channels(index))
    make_conv = partial(layers.make_conv, groups=shape.groups)
    in_channels = shape.stem_channels if index == 0 else shape.out_channels(index - 1)
    out_channels = shape.out_channels(index)
    stride = first_stride
    stage = nn.Sequential()
    for _ in range(BLOCKS_PER_STAGE[shape.depth][index]):
        block = make_block(in_channels, out_channels, stride=stride, make_conv=make_conv, norm=norm)
        if layers.make_context is not None:
            block.context = layers.make_context(out_channels)
        stage.append(block)
        in_channels = out_channels
        stride = 1
    return stage


class ResNet(nn.Module):
    """Returns the output of each of its stages, at strides 4, 8 and so on."""

    def __init__(
        self,
        shape: ResNetShape,
        stages: Sequence[StageLayers],
        *,
        stem_norm: NormFactory,
        norm: NormFactory,
        freeze_at: int,
    ) -> None:
        """Build the stem, and a stage for each entry of `stages`.

        Args:
            freeze_at: 1 freezes the stem, 2 also res2, and so on. Their statistics are frozen too.
        """
        super().__init__()
        self.freeze_at = max(freeze_at, 0)
        self.out_channels = tuple(shape.out_channels(index) for index in range(len(stages)))
        self.strides = STAGE_STRIDES[: len(stages)]
        self.stem = Stem(shape.stem_channels, stem_norm)
        for index, layers in enumerate(stages):
            first_stride = 1 if index == 0 else 2
            stage = _make_stage(shape, index, layers, norm, first_stride=first_stride)
            self.add_module(f"layer{index + 1}", stage)
        for frozen in self._frozen_stages():
            frozen.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for frozen in self._frozen_stages():
            frozen.eval()
        return self

    def forward(self, x: Tensor, sizes: Tensor) -> list[Tensor]:
        """Take [B, 3, H, W] images, whose sizes before padding are [B, 2]."""
        x = self.stem(x)
        outputs = []
        for index, stride in enumerate(self.strides):
            stage_sizes = (sizes + stride - 1) // stride  # rounded up
            for block in getattr(self, f"layer{index + 1}"):
                x = block(x, stage_sizes)
            outputs.append(x)
        return outputs

    def layer_paths(self) -> list[str]:
        """Return the paths of the stem and of each block, input first."""
        blocks = [path for path, x in self.named_modules() if isinstance(x, ResidualBlock)]
        return ["stem", *blocks]

    def _frozen_stages(self) -> list[nn.Module]:
        return list(self.children())[: self.freeze_at]


class Res5(nn.Module):
    """The last stage, run on RoIs as the C4 models' heads do. Dilation replaces its stride."""

    def __init__(self, shape: ResNetShape, norm: NormFactory, *, dilation: int) -> None:
        super().__init__()
        layers = StageLayers(partial(conv, dilation=dilation))
        first_stride = 1 if dilation > 1 else 2
        stage = _make_stage(shape, _RES5_INDEX, layers, norm, first_stride=first_stride)
        self.head = nn.ModuleDict({"layer4": stage})
        self.out_channels = shape.out_channels(_RES5_INDEX)

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        """Ignore `valid`: with live batch norms in this stage, a model gets no padded RoIs."""
        return self.head["layer4"](x)
