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
        fields: int,
        gated: bool,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        """Build both convolutions.

        Args:
            fields: the number of deformable groups, each of which has its own offsets.
            gated: modulate, that is, also predict a weight for each tap.
        """
        super().__init__()
        if in_channels % fields:
            raise InputError(
                f"MODEL.RESNETS.DEFORMABLE_GROUPS is {fields}, which does not divide the "
                f"{in_channels} channels of a deformable convolution. Set it to a number that does."
            )
        taps = fields * kernel**2
        self.modulated = gated
        self.offset_channels = 2 * taps
        modulation_channels = taps if gated else 0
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
                stride=self.conv.stride,
                padding=self.conv.padding,
                mask=modulation,
            )
        return y.to(x.dtype, memory_format=torch.channels_last)
