"""The whole detector, from pixels to losses or detections."""

import torch
from torch import Tensor, nn

from detbench.modeling.backbone.base import Backbone
from detbench.modeling.normalize import Normalize
from detbench.modeling.postprocessor import PostProcessor, ranked_again
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.rpn.retinanet import RetinaNet
from detbench.modeling.rpn.rpn import Proposer
from detbench.ops.geometry import Geometry
from detbench.ops.modes import PLAIN, ExecutionMode
from detbench.structures import Batch, Detections, Pyramid, SumAndCount


class GeneralizedRCNN(nn.Module):
    """A backbone, an RPN and RoI heads. RetinaNet and RPN-only models have no RoI heads."""

    def __init__(
        self,
        normalize: Normalize,
        backbone: Backbone,
        rpn: Proposer | RetinaNet,
        roi_heads: RoIHeads | None,
        postprocessor: PostProcessor,
        geometry: Geometry,
    ) -> None:
        super().__init__()
        self.normalize = normalize
        self.backbone = backbone
        self.rpn = rpn
        self.roi_heads = roi_heads
        self.postprocessor = postprocessor
        self.geometry = geometry

    @property
    def device(self) -> torch.device:
        return self.normalize.mean.device

    @property
    def heads(self) -> dict[str, nn.Module]:
        """The RoI heads by name, those of plug-ins included."""
        if self.roi_heads is None:
            return {}
        return dict(self.roi_heads.named_children())

    @property
    def is_rpn_only(self) -> bool:
        return self.roi_heads is None and isinstance(self.rpn, Proposer)

    def forward(self, batch: Batch, mode: ExecutionMode = PLAIN) -> dict[str, SumAndCount]:
        """Return the terms to minimise, named `loss_*`, and the metrics to log."""
        pyramid = self.features(batch.images, batch.sizes, batch.body_features)
        proposals, rpn_terms = self.rpn(pyramid, batch, mode)
        if self.roi_heads is None:
            return rpn_terms
        head_terms = self.roi_heads(pyramid, proposals, batch, mode)
        return {**head_terms, **rpn_terms}

    @torch.no_grad()
    def detect(
        self,
        images: Tensor,
        sizes: Tensor,
        mode: ExecutionMode = PLAIN,
        body_features: Tensor | None = None,
    ) -> Detections:
        """Find objects in [B, H, W, 3] uint8 RGB images, whose unpadded sizes are [B, 2]."""
        # Scoring. In the fast mode, its shapes are fixed and it never waits for the device.
        pyramid = self.features(images, sizes, body_features)
        candidates = self.candidates(pyramid, sizes, self.postprocessor.min_score, mode)

        # Post-processing. In every mode, its shapes depend on how many objects are found.
        if mode.pads_candidates:
            detections = self.postprocessor.from_padded(candidates, len(sizes), mode)
        else:
            detections = self.postprocessor(candidates, len(sizes))
        return self.predict_heads(pyramid, detections, sizes, mode)

    def features(
        self, images: Tensor, sizes: Tensor, body_features: Tensor | None = None
    ) -> Pyramid:
        """Normalise [B, H, W, 3] uint8 RGB images, and run the backbone on them.

        `body_features`, from a `FrozenBody`, stand in for the body.
        """
        return self.backbone.pyramid(self.normalize(images, sizes), sizes, body_features)

    def candidates(
        self, pyramid: Pyramid, sizes: Tensor, min_score: Tensor | float, mode: ExecutionMode
    ) -> Detections:
        """Return the boxes that score above `min_score`, before NMS.

        A mode that pads its candidates returns the other boxes too, with a score of -1.
        """
        if self.roi_heads is None or isinstance(self.rpn, RetinaNet):
            return self.rpn.candidates(pyramid, sizes, min_score, mode)
        proposals = self.rpn.propose(pyramid, sizes, mode)
        return self.roi_heads.candidates(pyramid, proposals, sizes, min_score, mode)

    def predict_heads(
        self, pyramid: Pyramid, detections: Detections, sizes: Tensor, mode: ExecutionMode
    ) -> Detections:
        """Add masks, keypoints and the outputs of plug-in heads to the detections."""
        if self.roi_heads is None:
            return detections
        detections = self.roi_heads.predict_heads(pyramid, detections, sizes, mode)
        if self.roi_heads.has_registered_mask:
            return ranked_again(detections, self.postprocessor.min_score)
        return detections
