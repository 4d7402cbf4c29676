"""The stack of convolutions with which the mask and keypoint heads begin."""

from itertools import pairwise

from torch import Tensor, nn

from detbench.modeling.layers import MSRA, conv, run_on_rois, with_norm
from detbench.norms.registry import NormFactory


class Tower(nn.Module):
    """3x3 convolutions for RoIs, each with a ReLU, named `prefix` and a number from 1."""

    def __init__(
        self,
        prefix: str,
        in_channels: int,
        conv_channels: tuple[int, ...],
        *,
        dilation: int,
        norm: NormFactory | None,
    ) -> None:
        super().__init__()
        widths = (in_channels, *conv_channels)
        self.out_channels = widths[-1]
        for number, (layer_in, layer_out) in enumerate(pairwise(widths), 1):
            layer = conv(layer_in, layer_out, 3, dilation=dilation, init=MSRA)
            self.add_module(f"{prefix}{number}", with_norm(layer, norm))

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        for block in self.children():
            x = run_on_rois(block, x, valid).relu()
        return x
