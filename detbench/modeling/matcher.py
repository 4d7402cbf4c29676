"""Assigns anchors and proposals to ground truth.

B: images. G: ground-truth slots, padding included. N: candidates.
"""

from dataclasses import dataclass

from torch import Tensor

from detbench.ops.modes import ExecutionMode


@dataclass(frozen=True)
class Matcher:
    foreground: float  # positive from this IoU
    background: float  # negative below this IoU
    keep_best: bool = False  # also positive: the candidates that overlap an object most

    def __call__(
        self, objects: Tensor, valid: Tensor, candidates: Tensor, mode: ExecutionMode
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Match [B or 1, N, 4] candidates with [B, G, 4] objects, of which `valid` are real.

        Returns:
            The slot that each candidate overlaps most, and whether it is positive and negative,
            all [B, N]. In an image without objects, every candidate is negative.
        """
        iou, slot, closest, _ = mode.best_overlaps(objects, valid, candidates, self.keep_best)
        positive = (iou >= self.foreground) | closest
        return slot, positive, (iou < self.background) & ~positive
