"""Greedy non-maximum suppression that returns a mask, so that its result has a fixed shape."""

import torch
import torchvision
from torch import Tensor


def nms_mask(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """Suppress within each group of boxes.

    Args:
        boxes: [groups, N, 4] fp32, best first.
        valid: [groups, N] bool. An invalid box is not kept, and suppresses nothing.
        threshold: a box is dropped when a kept, better one overlaps it by more than this IoU.

    Returns:
        [groups, N] bool, true for the boxes that stay.
    """
    keep = torch.zeros_like(valid)
    for group in range(len(boxes)):
        (slots,) = valid[group].nonzero(as_tuple=True)
        scores = -slots.float()  # An earlier slot holds a better box.
        survivors = torchvision.ops.nms(boxes[group, slots], scores, threshold)
        keep[group, slots[survivors]] = 1
    return keep
