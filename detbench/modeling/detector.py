"""Faster R-CNN and Mask R-CNN."""

import torch
from torch import Tensor, nn

from detbench.modeling.backbone.fpn import Backbone
from detbench.modeling.normalize import Normalize
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.rpn.rpn import RPN
from detbench.ops.geometry import Geometry
from detbench.ops.ways import PLAIN, Way
from detbench.structures import Batch, Detections, Pyramid, Tally


class GeneralizedRCNN(nn.Module):
    def __init__(
        self,
        normalize: Normalize,
        backbone: Backbone,
        rpn: RPN,
        roi_heads: RoIHeads,
        geometry: Geometry,
    ) -> None:
        super().__init__()
        self.normalize, self.backbone, self.rpn, self.roi_heads = (
            normalize,
            backbone,
            rpn,
            roi_heads,
        )
        self.geometry = geometry

    @property
    def device(self) -> torch.device:
        return self.normalize.mean.device

    def forward(self, batch: Batch, way: Way = PLAIN) -> dict[str, Tally]:
        """Return the terms to minimise, named `loss_*`, and the figures to watch."""
        pyramid = self.features(batch.images, batch.sizes)
        proposals, rpn_terms = self.rpn(pyramid, batch, way)
        return {**self.roi_heads(pyramid, proposals, batch, way), **rpn_terms}

    @torch.no_grad()
    def detect(self, images: Tensor, sizes: Tensor, way: Way = PLAIN) -> list[Detections]:
        """Find objects in [B, H, W, 3] uint8 RGB images, whose unpadded sizes are [B, 2]."""
        pyramid = self.features(images, sizes)
        return self.roi_heads.detect(pyramid, self.rpn.propose(pyramid, sizes, way), sizes, way)

    def features(self, images: Tensor, sizes: Tensor) -> Pyramid:
        return Pyramid.of(self.backbone(self.normalize(images, sizes), sizes))
