"""The mask head: a small bitmap for each foreground RoI. R: RoIs."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import MSRA, conv, gaussian, initialise
from detbench.modeling.losses import masked_sum
from detbench.modeling.pooler import Pooler
from detbench.ops.boxes import area
from detbench.ops.masks import crop_masks
from detbench.ops.ways import Way
from detbench.structures import Batch, Detections, Pyramid, Samples, Tally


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
        if self.conv5_mask is not None:
            x = self.conv5_mask(x).relu()
        layer = self.mask_fcn_logits
        assert layer.bias is not None
        weight = layer.weight.flatten(1).index_select(0, labels)[:, None, None]
        bias = layer.bias.index_select(0, labels)[:, None, None]
        return (x.permute(0, 2, 3, 1) * weight).sum(-1) + bias


class MaskHead(nn.Module):
    def __init__(
        self, pooler: Pooler, feature_extractor: nn.Module, predictor: MaskPredictor
    ) -> None:
        super().__init__()
        self.pooler, self.feature_extractor, self.predictor = pooler, feature_extractor, predictor

    def forward(
        self,
        pyramid: Pyramid,
        samples: Samples,
        batch: Batch,
        way: Way,
        shared: Callable[[Tensor, Tensor], Tensor] | None,
    ) -> dict[str, Tally]:
        """Train on the positive samples whose object has a mask.

        `shared` gives the features for images and slots, where the box head has computed them.
        """
        wanted = (samples.labels > 0) & (area(batch.mask_windows) > 0).gather(1, samples.objects)
        rows, real = way.rows(wanted)
        images, boxes = rows // wanted.shape[1], samples.boxes.flatten(0, 1)[rows]
        if shared is None:
            features = self.feature_extractor(self.pooler(pyramid, boxes, images, way), real)
        else:
            features = shared(images, rows % wanted.shape[1])
        logits = self.predictor(features, samples.labels.flatten()[rows])
        targets = crop_masks(
            batch.masks.flatten(0, 1),
            batch.mask_windows.flatten(0, 1),
            images * batch.masks.shape[1] + samples.objects.flatten()[rows],
            self.pooler.geometry.corners(boxes),
            logits.shape[-1],
        )
        loss = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
        total = masked_sum(loss.mean((1, 2)), wanted.flatten()[rows])
        return {"loss_mask": Tally(total, wanted.sum())}

    def detect(self, pyramid: Pyramid, found: Detections, way: Way) -> dict[str, Tensor]:
        pooled = self.pooler(pyramid, found.boxes, found.images, way)
        features = self.feature_extractor(pooled, None)
        return {"masks": self.predictor(features, found.labels).sigmoid()}
