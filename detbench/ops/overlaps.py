"""Finds the best overlaps between objects and candidate boxes, without keeping their IoU matrix.

B: images. G: ground-truth slots, padding included. N: candidates.
"""

import torch
from torch import Tensor

from detbench.ops.boxes import pairwise_iou

# Objects compared at a time, which bounds the IoU matrix in a crowded image.
_CHUNK = 32
# An IoU that is computed twice may be rounded differently, so ties get a few ulps of room.
TIE = 1 - 1e-6


def best_overlaps(
    objects: Tensor, valid: Tensor, candidates: Tensor, mark_closest: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compare [B or 1, N, 4] candidates with [B, G, 4] objects, of which [B, G] `valid` are real.

    The slots after the last real object cost nothing.

    Returns:
        iou: [B, N] each candidate's highest IoU; -1 in an image without objects.
        slot: [B, N] the first object with that IoU.
        closest: [B, N] whether no candidate overlaps some object more. False unless `mark_closest`.
        object_iou: [B, G] each object's highest IoU; -1 in padded slots.
    """
    best = candidates.new_full((len(objects), candidates.shape[1]), -1)
    slot = torch.zeros_like(best, dtype=torch.long)
    closest = torch.zeros_like(best, dtype=torch.bool)
    object_iou = candidates.new_full(valid.shape, -1)
    used = int(used_slots(valid).max())
    for first in range(0, used, _CHUNK):
        chunk = slice(first, min(first + _CHUNK, used))
        iou = pairwise_iou(objects[:, chunk], candidates)
        iou = iou.masked_fill_(~valid[:, chunk, None], -1)
        overlap, index = iou.max(1)
        slot = torch.where(overlap > best, index + first, slot)
        best = best.maximum(overlap)
        object_iou[:, chunk] = iou.amax(2)
        if mark_closest:
            least = (object_iou[:, chunk, None] * TIE).clamp(min=1e-12)
            closest |= (iou >= least).any(1)
    return best, slot, closest, object_iou


def used_slots(valid: Tensor) -> Tensor:
    """Return [B]: the number of slots up to and including each image's last real object."""
    return (valid * torch.arange(1, valid.shape[1] + 1, device=valid.device)).amax(1)
