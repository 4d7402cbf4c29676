"""The mask head: a small bitmap for each foreground RoI. R: RoIs."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import MSRA, conv, gaussian, initialise
from detbench.modeling.losses import masked_sum
from detbench.modeling.pooler import Pooler, SelectedRoIs
from detbench.ops.boxes import area
from detbench.ops.masks import crop_masks
from detbench.ops.modes import ExecutionMode
from detbench.structures import Batch, Detections, Pyramid, SampledRoIs, SumAndCount


class MaskPredictor(nn.Module):
    def __init__(self, c_in: int, classes: int, *, upsampled: int | None) -> None:
        """With `upsampled`, the resolution is first doubled, to that many channels."""
        super().__init__()
        self.conv5_mask = nn.ConvTranspose2d(c_in, upsampled, 2, 2) if upsampled else None
        if self.conv5_mask is not None:
            initialise(self.conv5_mask, MSRA)
        # MSRA's scale for COCO's 81 classes. Its scale for 2 would give logits six times as large.
        init = gaussian(math.sqrt(2 / max(classes, 81)))
        self.mask_fcn_logits = conv(upsampled or c_in, classes, 1, init=init)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Return [R, M, M] fp32 logits for each RoI's own class; the others are never needed."""
        layer = self.mask_fcn_logits
        doubling = self.conv5_mask
        rois, _, side, _ = x.shape
        x = x.permute(0, 2, 3, 1)
        assert layer.bias is not None
        weight = layer.weight.flatten(1).index_select(0, labels)
        bias = layer.bias.index_select(0, labels)[:, None, None]
        if doubling is None:
            return _dot(x, weight) + bias
        # Its 2x2 blocks do not overlap, so it is a matrix product, and only the logits are moved.
        assert doubling.bias is not None
        kernel = doubling.weight.permute(2, 3, 1, 0).flatten(0, 2)
        x = F.linear(x.flatten(0, 2), kernel, doubling.bias.repeat(4)).relu_()
        blocks = _dot(x.view(rois, side, side, 2, 2, doubling.out_channels), weight)
        return blocks.transpose(2, 3).flatten(3).flatten(1, 2) + bias


def _dot(features: Tensor, weight: Tensor) -> Tensor:
    """Multiply [R, ..., C] features by each RoI's own [R, C] weights, and sum over C."""
    products = features.flatten(1, -2) * weight[:, None].to(features.dtype)
    return products.sum(-1).float().view(features.shape[:-1])


class MaskHead(nn.Module):
    def __init__(
        self, pooler: Pooler, feature_extractor: nn.Module, predictor: MaskPredictor
    ) -> None:
        super().__init__()
        self.pooler, self.feature_extractor, self.predictor = pooler, feature_extractor, predictor

    def wanted(self, samples: SampledRoIs, batch: Batch) -> Tensor:
        """Train on the positive samples whose object has a mask."""
        return (samples.labels > 0) & (area(batch.mask_windows) > 0).gather(1, samples.objects)

    def forward(
        self, features: Tensor, chosen: SelectedRoIs, samples: SampledRoIs, batch: Batch
    ) -> dict[str, SumAndCount]:
        logits = self.predictor(features, samples.labels.flatten()[chosen.rows])
        targets = crop_masks(
            batch.masks.flatten(0, 1),
            batch.mask_windows.flatten(0, 1),
            chosen.images * batch.masks.shape[1] + samples.objects.flatten()[chosen.rows],
            self.pooler.geometry.corners(chosen.boxes),
            logits.shape[-1],
        )
        loss = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
        counted = chosen.counted
        return {"loss_mask": SumAndCount(masked_sum(loss.mean((1, 2)), counted), counted.sum())}

    def detect(self, pyramid: Pyramid, found: Detections, mode: ExecutionMode) -> dict[str, Tensor]:
        pooled = self.pooler(pyramid, found.boxes, found.images, mode)
        features = self.feature_extractor(pooled, None)
        return {"masks": self.predictor(features, found.labels).sigmoid()}
