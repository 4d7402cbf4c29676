"""A backbone, an RPN and RoI heads. RetinaNet and RPN-only models have no RoI heads."""

import torch
from torch import Tensor, nn

from detbench.modeling.backbone.fpn import Backbone
from detbench.modeling.filter import DetectionFilter
from detbench.modeling.normalize import Normalize
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.rpn.retinanet import RetinaNet
from detbench.modeling.rpn.rpn import RPN
from detbench.ops.geometry import Geometry
from detbench.ops.ways import PLAIN, Way
from detbench.structures import Batch, Detections, Pyramid, Tally


class GeneralizedRCNN(nn.Module):
    def __init__(
        self,
        normalize: Normalize,
        backbone: Backbone,
        rpn: RPN | RetinaNet,
        roi_heads: RoIHeads | None,
        keep: DetectionFilter,
        geometry: Geometry,
    ) -> None:
        super().__init__()
        self.normalize, self.backbone, self.rpn = normalize, backbone, rpn
        self.roi_heads, self.keep, self.geometry = roi_heads, keep, geometry

    @property
    def device(self) -> torch.device:
        return self.normalize.mean.device

    @property
    def heads(self) -> dict[str, nn.Module]:
        return {} if self.roi_heads is None else dict(self.roi_heads.named_children())

    @property
    def only_proposes(self) -> bool:
        return self.roi_heads is None and isinstance(self.rpn, RPN)

    def forward(self, batch: Batch, way: Way = PLAIN) -> dict[str, Tally]:
        """Return the terms to minimise, named `loss_*`, and the figures to watch."""
        pyramid = self.features(batch.images, batch.sizes)
        proposals, rpn_terms = self.rpn(pyramid, batch, way)
        if self.roi_heads is None:
            return rpn_terms
        return {**self.roi_heads(pyramid, proposals, batch, way), **rpn_terms}

    @torch.no_grad()
    def detect(self, images: Tensor, sizes: Tensor, way: Way = PLAIN) -> Detections:
        """Find objects in [B, H, W, 3] uint8 RGB images, whose unpadded sizes are [B, 2]."""
        pyramid = self.features(images, sizes)
        found = self.candidates(pyramid, sizes, self.keep.min_score, way)
        if way.pads_candidates:
            kept = self.keep.from_padded(found, len(sizes), way)
        else:
            kept = self.keep(found, len(sizes))
        return self.describe(pyramid, kept, way)

    def candidates(
        self, pyramid: Pyramid, sizes: Tensor, least: Tensor | float, way: Way
    ) -> Detections:
        """Return the boxes that score above `least`, before NMS."""
        if self.roi_heads is None or isinstance(self.rpn, RetinaNet):
            return self.rpn.candidates(pyramid, sizes, least, way)
        proposals = self.rpn.propose(pyramid, sizes, way)
        return self.roi_heads.box.candidates(pyramid, proposals, sizes, least, way)

    def describe(self, pyramid: Pyramid, found: Detections, way: Way) -> Detections:
        return found if self.roi_heads is None else self.roi_heads.describe(pyramid, found, way)

    def features(self, images: Tensor, sizes: Tensor) -> Pyramid:
        return Pyramid.of(self.backbone(self.normalize(images, sizes), sizes))
