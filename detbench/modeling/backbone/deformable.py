"""Deformable convolution (Dai et al., 2017), and its modulated form (Zhu et al., 2019)."""

import torch
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from detbench.errors import InputError
from detbench.modeling.layers import conv


class DeformableConv(nn.Module):
    """A convolution whose taps move by offsets that a second convolution predicts.

    Offsets start at zero, so pretrained kernels read their old pixels. Modulation starts at a half.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int,
        *,
        deformable_groups: int,
        modulated: bool,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        """Build both convolutions.

        Args:
            deformable_groups: how many groups of channels have their own offsets.
            modulated: also predict a weight for each tap.
        """
        super().__init__()
        if in_channels % deformable_groups:
            raise InputError(
                f"MODEL.RESNETS.DEFORMABLE_GROUPS is {deformable_groups}, which does not divide "
                f"a deformable convolution's {in_channels} channels. Set it to a number that does."
            )
        taps = deformable_groups * kernel**2
        self.modulated = modulated
        self.offset_channels = 2 * taps
        modulation_channels = taps if modulated else 0
        predicted_channels = self.offset_channels + modulation_channels
        self.offset = conv(in_channels, predicted_channels, kernel, init=nn.init.zeros_)
        self.conv = conv(in_channels, out_channels, kernel, groups=groups, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        predicted = self.offset(x).float()
        modulation = predicted[:, self.offset_channels :].sigmoid() if self.modulated else None
        offsets = predicted[:, : self.offset_channels]
        with torch.autocast(x.device.type, enabled=False):  # The operator has no bf16 kernel.
            y = deform_conv2d(
                x.float(),
                offsets,
                self.conv.weight,
                self.conv.bias,
                stride=self.conv.stride,
                padding=self.conv.padding,
                mask=modulation,
            )
        return y.to(x.dtype, memory_format=torch.channels_last)
