"""Chooses the detections among a model's candidates."""

from dataclasses import dataclass

import torch
import torchvision

from detbench.structures import Detections


@dataclass(frozen=True)
class DetectionFilter:
    min_score: float
    nms_threshold: float  # within each class; 0 is off
    per_image: int

    def __call__(self, found: Detections, images: int) -> Detections:
        """NMS runs image by image, so that no rounding depends on the place in the batch."""
        finite, kept = found.boxes.isfinite().all(1), []
        for image in range(images):
            (own,) = ((found.images == image) & finite).nonzero(as_tuple=True)
            kept.append(own[self._best_first(found.rows(own))[: self.per_image]])
        return found.rows(torch.cat(kept))

    def _best_first(self, found: Detections) -> torch.Tensor:
        threshold = self.nms_threshold if self.nms_threshold > 0 else 1.0
        if not torch.compiler.is_exporting():
            return torchvision.ops.batched_nms(found.boxes, found.scores, found.labels, threshold)
        # batched_nms chooses its method by the number of boxes, which a graph cannot know.
        apart = found.labels[:, None] * torch.cat([found.boxes.flatten(), torch.ones(1)]).amax(0)
        return torchvision.ops.nms(found.boxes + apart, found.scores, threshold)
