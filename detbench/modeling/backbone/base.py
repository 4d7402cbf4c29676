"""A body and the neck that turns its stages into feature maps."""

import math

import torch
from torch import Tensor, nn

from detbench.errors import InputError
from detbench.modeling.backbone.fpn import FPN
from detbench.modeling.backbone.resnet import ResNet


class Backbone(nn.Module):
    """A body's pyramid or, without one, its last stage. Each level has `channels`."""

    def __init__(self, body: nn.Module, fpn: FPN | None, widths: list[int], channels: int) -> None:
        super().__init__()
        self.body, self.fpn, self.widths, self.channels = body, fpn, widths, channels

    def forward(self, images: Tensor, sizes: Tensor) -> list[Tensor]:
        stages = self.body(images, sizes) if isinstance(self.body, ResNet) else self._own(images)
        return [stages[-1]] if self.fpn is None else self.fpn(stages)

    def _own(self, images: Tensor) -> list[Tensor]:
        """Run a plug-in's body. At other strides, every anchor and RoI would be misplaced."""
        stages = self.body(images)
        stages = list(stages.values() if isinstance(stages, dict) else stages)
        if not torch.compiler.is_compiling():
            side = images.shape[3]
            found = [(x.shape[1], 2 ** round(math.log2(side / x.shape[-1]))) for x in stages]
            if found != (wanted := list(zip(self.widths, (4, 8, 16, 32), strict=True))):
                raise InputError(
                    f"The backbone's (channels, stride) are {found}. Make them {wanted}."
                )
        return stages
