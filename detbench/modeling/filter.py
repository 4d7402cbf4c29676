"""Chooses the detections among a model's candidates."""

from dataclasses import dataclass

import torch
import torchvision

from detbench.ops.boxes import sides
from detbench.ops.geometry import Geometry
from detbench.structures import Detections


@dataclass(frozen=True)
class DetectionFilter:
    min_score: float
    nms_threshold: float  # within each class; 0 is off
    per_image: int
    geometry: Geometry

    def __call__(self, found: Detections, images: int) -> Detections:
        """NMS runs image by image, so that no rounding depends on the place in the batch."""
        # An empty box takes up a place in detectron2, but not in torchvision.
        usable, kept = found.boxes.isfinite().all(1), []
        if self.geometry.name == "torchvision":
            usable &= sides(found.boxes).amin(1) >= 1e-2
        for image in range(images):
            (own,) = ((found.images == image) & usable).nonzero(as_tuple=True)
            kept.append(own[self._best_first(found.rows(own))[: self.per_image]])
        found = found.rows(torch.cat(kept))
        if self.geometry.aligned:
            found = found.rows((sides(found.boxes).amin(1) > 0).nonzero()[:, 0])
        return found

    def _best_first(self, found: Detections) -> torch.Tensor:
        threshold = self.nms_threshold
        if threshold <= 0:
            return found.scores.argsort(descending=True)
        if not torch.compiler.is_exporting():
            return torchvision.ops.batched_nms(found.boxes, found.scores, found.labels, threshold)
        # batched_nms chooses its method by the number of boxes, which a graph cannot know.
        apart = found.labels[:, None] * torch.cat([found.boxes.flatten(), torch.ones(1)]).amax(0)
        return torchvision.ops.nms(found.boxes + apart, found.scores, threshold)
