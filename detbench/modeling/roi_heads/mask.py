"""The mask head: a small bitmap for each foreground RoI. R: RoIs."""

import math
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import MSRA, conv, gaussian, initialise, run, with_norm
from detbench.modeling.losses import masked_sum
from detbench.modeling.pooler import Pooler
from detbench.norms.registry import NormFactory
from detbench.ops.boxes import area
from detbench.ops.masks import crop_masks
from detbench.ops.ways import Way
from detbench.structures import Batch, Detections, Pyramid, Samples, Tally


class MaskTower(nn.Module):
    def __init__(self, widths: tuple[int, ...], *, dilation: int, norm: NormFactory | None) -> None:
        super().__init__()
        for number, (c_in, c_out) in enumerate(pairwise(widths), 1):
            layer = conv(c_in, c_out, 3, dilation=dilation, init=MSRA)
            self.add_module(f"mask_fcn{number}", with_norm(layer, norm))

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        for block in self.children():
            x = run(block, x, valid).relu()
        return x


class MaskPredictor(nn.Module):
    def __init__(self, channels: int, classes: int, *, upsample: bool) -> None:
        super().__init__()
        self.conv5_mask = nn.ConvTranspose2d(channels, channels, 2, 2) if upsample else None
        if self.conv5_mask is not None:
            initialise(self.conv5_mask, MSRA)
        # MSRA's scale for COCO's 81 classes. Its scale for 2 would give logits six times as large.
        self.mask_fcn_logits = conv(
            channels, classes, 1, init=gaussian(math.sqrt(2 / max(classes, 81)))
        )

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
        self, pooler: Pooler, feature_extractor: MaskTower, predictor: MaskPredictor
    ) -> None:
        super().__init__()
        self.pooler, self.feature_extractor, self.predictor = pooler, feature_extractor, predictor

    def forward(
        self, pyramid: Pyramid, samples: Samples, batch: Batch, way: Way
    ) -> dict[str, Tally]:
        """Train on the positive samples whose object has a mask."""
        wanted = (samples.labels > 0) & (area(batch.mask_windows) > 0).gather(1, samples.objects)
        rows, real = way.rows(wanted)
        images, boxes = rows // wanted.shape[1], samples.boxes.flatten(0, 1)[rows]
        features = self.feature_extractor(self.pooler(pyramid, boxes, images, way), real)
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
        features = self.feature_extractor(
            self.pooler(pyramid, found.boxes, found.images, way), None
        )
        return {"masks": self.predictor(features, found.labels).sigmoid()}
