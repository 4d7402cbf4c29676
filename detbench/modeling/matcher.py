"""Assigns anchors and proposals to ground truth.

B: images. G: ground-truth slots, padding included. N: candidates.
"""

from dataclasses import dataclass

from torch import Tensor

from detbench.ops.modes import ExecutionMode


@dataclass(frozen=True)
class Matcher:
    """Labels candidates as positive, negative or neither, by their IoU with the objects."""

    foreground_iou: float  # positive from this IoU
    background_iou: float  # negative below this IoU
    allow_low_quality: bool = False  # Each object's best candidates are positive at any IoU.

    def __call__(
        self, objects: Tensor, valid: Tensor, candidates: Tensor, mode: ExecutionMode
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Match [B or 1, N, 4] candidates with [B, G, 4] objects, of which `valid` are real.

        Returns:
            The slot that each candidate overlaps most, and whether it is positive and negative,
            all [B, N]. In an image without objects, every candidate is negative.
        """
        iou, slot, closest, _ = mode.best_overlaps(
            objects, valid, candidates, self.allow_low_quality
        )
        positive = (iou >= self.foreground_iou) | closest
        negative = (iou < self.background_iou) & ~positive
        return slot, positive, negative
