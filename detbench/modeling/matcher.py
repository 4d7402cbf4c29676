"""Assigns anchors and proposals to ground truth.

B: images. G: ground-truth slots, padding included. N: candidates.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from detbench.ops.boxes import pairwise_iou

# Objects compared at a time, which bounds the IoU matrix in a crowded image.
_CHUNK = 32
# A compiler may compute one IoU twice and round it differently, so ties get a few ulps of room.
_TIE = 1 - 1e-6


@dataclass(frozen=True)
class Matcher:
    foreground: float  # positive from this IoU
    background: float  # negative below this IoU
    keep_best: bool = False  # also positive: the candidates that overlap an object most

    def __call__(
        self, objects: Tensor, valid: Tensor, candidates: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Match [B or 1, N, 4] candidates with [B, G, 4] objects, of which `valid` are real.

        Returns:
            The slot that each candidate overlaps most, and whether it is positive and negative,
            all [B, N]. In an image without objects, every candidate is negative.
        """
        best = candidates.new_full((len(objects), candidates.shape[1]), -1)
        slot = torch.zeros_like(best, dtype=torch.long)
        favourite = torch.zeros_like(best, dtype=torch.bool)
        for first in range(0, objects.shape[1], _CHUNK):
            chunk = slice(first, first + _CHUNK)
            iou = pairwise_iou(objects[:, chunk], candidates)
            iou = iou.masked_fill(~valid[:, chunk, None], -1)
            overlap, index = iou.max(1)
            slot, best = torch.where(overlap > best, index + first, slot), best.maximum(overlap)
            if self.keep_best:
                highest = (iou.amax(2, keepdim=True) * _TIE).clamp(min=1e-12)
                favourite = favourite | (iou >= highest).any(1)
        positive = (best >= self.foreground) | favourite
        return slot, positive, (best < self.background) & ~positive
