"""Chooses the detections among a model's candidates."""

from dataclasses import dataclass

import torch
import torchvision

from detbench.ops.boxes import sides
from detbench.ops.geometry import Geometry
from detbench.ops.modes import ExecutionMode
from detbench.structures import Detections

_NMS_SLOTS = 2048  # per image


@dataclass(frozen=True)
class PostProcessor:
    min_score: float
    nms_threshold: float  # within each class; 0 is off
    per_image: int
    geometry: Geometry

    def __call__(self, found: Detections, images: int) -> Detections:
        """NMS runs image by image, so that no rounding depends on the place in the batch."""
        usable = self._usable(found.boxes)
        kept = []
        for image in range(images):
            (own,) = ((found.images == image) & usable).nonzero(as_tuple=True)
            kept.append(own[self._best_first(found.rows(own))[: self.per_image]])
        found = found.rows(torch.cat(kept))
        if self.geometry.aligned:
            found = found.rows((sides(found.boxes).amin(1) > 0).nonzero()[:, 0])
        return found

    def from_padded(self, found: Detections, images: int, mode: ExecutionMode) -> Detections:
        """Choose the same among padded candidates, with one wait for the device.

        NMS sees only each image's best candidates, since worse ones cannot suppress them. If too
        few of those survive while others were left out, all go through NMS in the plain way.
        """
        scores = found.scores.masked_fill(~self._usable(found.boxes), -1).view(images, -1)
        best_scores, rows = scores.topk(min(_NMS_SLOTS, scores.shape[1]))
        rows += torch.arange(images, device=rows.device)[:, None] * scores.shape[1]
        boxes = found.boxes[rows]
        kept = best_scores >= 0
        if self.nms_threshold > 0:
            # Shifted by their labels, boxes of different classes never overlap.
            spacing = boxes.masked_fill(~kept[..., None], 0).amax((1, 2), keepdim=True) + 1
            kept = mode.nms(
                boxes + found.labels[rows][..., None] * spacing, kept, self.nms_threshold
            )
        too_few = (kept.sum(1) < self.per_image) & ((scores >= 0).sum(1) > _NMS_SLOTS)
        kept &= kept.cumsum(1) <= self.per_image
        if self.geometry.aligned:
            kept &= sides(boxes).amin(-1) > 0

        flags = torch.cat([too_few, kept.flatten()]).cpu()
        if flags[:images].any():
            return self(found.rows((found.scores >= 0).nonzero()[:, 0]), images)
        slots = flags[images:].nonzero()[:, 0].to(rows.device, non_blocking=True)
        return found.rows(rows.flatten()[slots])

    def _usable(self, boxes: torch.Tensor) -> torch.Tensor:
        """An empty box takes up a place in detectron2, but not in torchvision."""
        usable = boxes.isfinite().all(1)
        if self.geometry.name == "torchvision":
            usable &= sides(boxes).amin(1) >= 1e-2
        return usable

    def _best_first(self, found: Detections) -> torch.Tensor:
        threshold = self.nms_threshold
        if threshold <= 0:
            return found.scores.argsort(descending=True)
        if not torch.compiler.is_exporting():
            return torchvision.ops.batched_nms(found.boxes, found.scores, found.labels, threshold)
        # batched_nms chooses its method by the number of boxes, which a graph cannot know.
        apart = found.labels[:, None] * torch.cat([found.boxes.flatten(), torch.ones(1)]).amax(0)
        return torchvision.ops.nms(found.boxes + apart, found.scores, threshold)
