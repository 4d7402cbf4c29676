"""Deformable convolution (Dai et al., 2017), and its modulated form (Zhu et al., 2019)."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from detbench.modeling.layers import conv


class DeformableConv(nn.Module):
    """Offsets start at zero, so pretrained kernels read their old pixels; gates start at a half."""

    bias = None

    def __init__(
        self, c_in: int, c_out: int, kernel: int, *, fields: int, gated: bool, **options: Any
    ) -> None:
        """The input's channels move in `fields` groups. If `gated`, each tap has a weight too."""
        super().__init__()
        taps = fields * kernel**2
        self.offset = conv(c_in, (2 + gated) * taps, kernel, init=nn.init.zeros_)
        self.conv, self.shifts, self.gated = conv(c_in, c_out, kernel, **options), 2 * taps, gated

    def forward(self, x: Tensor) -> Tensor:
        fields, layer = self.offset(x).float(), self.conv
        gates = fields[:, self.shifts :].sigmoid() if self.gated else None
        with torch.autocast(x.device.type, enabled=False):  # The operator has no bf16 kernel.
            shifts, grid = fields[:, : self.shifts], (layer.stride, layer.padding)
            y = deform_conv2d(x.float(), shifts, layer.weight, None, *grid, mask=gates)
        return y.to(x.dtype, memory_format=torch.channels_last)
