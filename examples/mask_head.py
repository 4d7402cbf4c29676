"""A mask head of two convolutions. Select it with MODEL.ROI_MASK_HEAD.HEAD TwoConvs."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from detbench import MASK_HEADS


@MASK_HEADS.register("TwoConvs")
class TwoConvs(nn.Module):
    fixed_shapes = True

    def __init__(self, cfg: Any, channels: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(channels, 32, 3, padding=1)
        self.output = nn.Conv2d(32, 1, 3, padding=1)

    def logits(self, rois: Any) -> Tensor:
        features = rois.pool(rois.boxes)
        return self.output(self.hidden(features).relu())[:, 0].float()

    def forward(self, rois: Any) -> dict[str, tuple[Tensor, Tensor]]:
        logits = self.logits(rois)
        targets = rois.targets(rois.boxes, logits.shape[-1])
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((1, 2))
        return {"loss_mask": ((losses * rois.valid_mask).sum(), rois.valid_mask.sum())}

    def detect(self, rois: Any) -> dict[str, Tensor]:
        return {"masks": self.logits(rois).sigmoid()}
