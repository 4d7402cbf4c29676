"""A backbone, an RPN and RoI heads. RetinaNet and RPN-only models have no RoI heads."""

import torch
from torch import Tensor, nn

from detbench.modeling.backbone.base import Backbone
from detbench.modeling.normalize import Normalize
from detbench.modeling.postprocessor import PostProcessor
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.rpn.retinanet import RetinaNet
from detbench.modeling.rpn.rpn import RPN
from detbench.ops.geometry import Geometry
from detbench.ops.modes import PLAIN, ExecutionMode
from detbench.structures import Batch, Detections, Pyramid, SumAndCount


class GeneralizedRCNN(nn.Module):
    def __init__(
        self,
        normalize: Normalize,
        backbone: Backbone,
        rpn: RPN | RetinaNet,
        roi_heads: RoIHeads | None,
        postprocessor: PostProcessor,
        geometry: Geometry,
    ) -> None:
        super().__init__()
        self.normalize, self.backbone, self.rpn = normalize, backbone, rpn
        self.roi_heads, self.postprocessor, self.geometry = roi_heads, postprocessor, geometry

    @property
    def device(self) -> torch.device:
        return self.normalize.mean.device

    @property
    def heads(self) -> dict[str, nn.Module]:
        return {} if self.roi_heads is None else dict(self.roi_heads.named_children())

    @property
    def is_rpn_only(self) -> bool:
        return self.roi_heads is None and isinstance(self.rpn, RPN)

    def forward(self, batch: Batch, mode: ExecutionMode = PLAIN) -> dict[str, SumAndCount]:
        """Return the terms to minimise, named `loss_*`, and the figures to watch."""
        pyramid = self.features(batch.images, batch.sizes)
        proposals, rpn_terms = self.rpn(pyramid, batch, mode)
        if self.roi_heads is None:
            return rpn_terms
        return {**self.roi_heads(pyramid, proposals, batch, mode), **rpn_terms}

    @torch.no_grad()
    def detect(self, images: Tensor, sizes: Tensor, mode: ExecutionMode = PLAIN) -> Detections:
        """Find objects in [B, H, W, 3] uint8 RGB images, whose unpadded sizes are [B, 2]."""
        pyramid = self.features(images, sizes)
        found = self.candidates(pyramid, sizes, self.postprocessor.min_score, mode)
        if mode.pads_candidates:
            kept = self.postprocessor.from_padded(found, len(sizes), mode)
        else:
            kept = self.postprocessor(found, len(sizes))
        return self.predict_heads(pyramid, kept, mode)

    def candidates(
        self, pyramid: Pyramid, sizes: Tensor, min_score: Tensor | float, mode: ExecutionMode
    ) -> Detections:
        """Return the boxes that score above `min_score`, before NMS."""
        if self.roi_heads is None or isinstance(self.rpn, RetinaNet):
            return self.rpn.candidates(pyramid, sizes, min_score, mode)
        proposals = self.rpn.propose(pyramid, sizes, mode)
        return self.roi_heads.box.candidates(pyramid, proposals, sizes, min_score, mode)

    def predict_heads(self, pyramid: Pyramid, found: Detections, mode: ExecutionMode) -> Detections:
        return (
            found if self.roi_heads is None else self.roi_heads.predict_heads(pyramid, found, mode)
        )

    def features(self, images: Tensor, sizes: Tensor) -> Pyramid:
        return Pyramid.of(self.backbone(self.normalize(images, sizes), sizes))
