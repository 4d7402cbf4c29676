"""Finds the best overlaps between objects and candidate boxes, without keeping their IoU matrix.

B: images. G: ground-truth slots, padding included. N: candidates.
"""

import torch
from torch import Tensor

from detbench.ops.boxes import pairwise_iou

# Comparing only so many objects at a time bounds the IoU matrix in a crowded image.
_OBJECTS_AT_ONCE = 32
# An IoU ties with the best from this share of it. Computed twice, it may differ by a few ulps.
TIE_FACTOR = 1 - 1e-6
# An object that nothing overlaps has no closest candidate.
MIN_CLOSEST_IOU = 1e-12

Overlaps = tuple[Tensor, Tensor, Tensor, Tensor]
"""What `best_overlaps` returns. A custom operator cannot return a named tuple."""


def best_overlaps(
    objects: Tensor, valid: Tensor, candidates: Tensor, mark_closest: bool
) -> Overlaps:
    """Compare [B or 1, N, 4] candidates with [B, G, 4] objects, of which [B, G] `valid` are real.

    The slots after the last real object cost nothing.

    Returns:
        iou: [B, N] each candidate's highest IoU; -1 in an image without objects.
        slot: [B, N] the first object with that IoU.
        closest: [B, N] whether it is some object's best candidate. False unless `mark_closest`.
        object_iou: [B, G] each object's highest IoU; -1 in padded slots.
    """
    best_iou = candidates.new_full((len(objects), candidates.shape[1]), -1)
    best_slot = torch.zeros_like(best_iou, dtype=torch.long)
    closest = torch.zeros_like(best_iou, dtype=torch.bool)
    object_iou = candidates.new_full(valid.shape, -1)
    num_slots = int(used_slots(valid).max())
    for start in range(0, num_slots, _OBJECTS_AT_ONCE):
        chunk = slice(start, min(start + _OBJECTS_AT_ONCE, num_slots))
        iou = pairwise_iou(objects[:, chunk], candidates)
        iou.masked_fill_(~valid[:, chunk, None], -1)
        chunk_iou, chunk_slot = iou.max(1)
        best_slot = torch.where(chunk_iou > best_iou, chunk_slot + start, best_slot)
        best_iou = best_iou.maximum(chunk_iou)
        object_iou[:, chunk] = iou.amax(2)
        if mark_closest:
            min_iou = (object_iou[:, chunk, None] * TIE_FACTOR).clamp(min=MIN_CLOSEST_IOU)
            closest |= (iou >= min_iou).any(1)
    return best_iou, best_slot, closest, object_iou


def used_slots(valid: Tensor) -> Tensor:
    """Return [B]: the number of slots up to and including each image's last real object."""
    return (valid * torch.arange(1, valid.shape[1] + 1, device=valid.device)).amax(1)
