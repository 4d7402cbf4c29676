"""The best overlaps between objects and candidates, with no IoU matrix in memory.

A program holds a block of one image's candidates, and walks that image's real objects.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from detbench.ops.boxes import MIN_UNION
from detbench.ops.overlaps import MIN_CLOSEST_IOU, TIE_FACTOR, Overlaps, used_slots

_BLOCK = 1024  # candidates per program
# A kernel can read only those globals that are constexpr.
_MIN_UNION = tl.constexpr(MIN_UNION)
_MIN_CLOSEST_IOU = tl.constexpr(MIN_CLOSEST_IOU)


@triton.jit
def walk_objects(
    objects: tl.tensor,
    valid: tl.tensor,
    slots_in_use: tl.tensor,
    candidates: tl.tensor,
    best_iou: tl.tensor,
    best_slot: tl.tensor,
    closest: tl.tensor,
    object_iou: tl.tensor,
    num_slots: int,
    num_candidates: int,
    image_stride: int,
    tie_factor: float,
    BLOCK: tl.constexpr,
    MARK: tl.constexpr,
) -> None:
    """Find the best IoUs or, with `MARK`, the candidates that tie with an object's best."""
    image = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_range = index < num_candidates
    box = candidates + image * image_stride + index * 4
    # The lanes past the end hold an empty box, which overlaps nothing.
    left = tl.load(box, mask=in_range, other=0.0)
    top = tl.load(box + 1, mask=in_range, other=0.0)
    right = tl.load(box + 2, mask=in_range, other=0.0)
    bottom = tl.load(box + 3, mask=in_range, other=0.0)
    area = (right - left) * (bottom - top)
    best = tl.full([BLOCK], -1.0, tl.float32)
    slot = tl.zeros([BLOCK], tl.int64)
    marked = tl.zeros([BLOCK], tl.int1)
    first_row = image * num_slots
    end_row = first_row + tl.load(slots_in_use + image)
    row = first_row
    while row < end_row:
        if tl.load(valid + row) != 0:
            x1 = tl.load(objects + row * 4)
            y1 = tl.load(objects + row * 4 + 1)
            x2 = tl.load(objects + row * 4 + 2)
            y2 = tl.load(objects + row * 4 + 3)
            width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
            height = tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
            intersection = width * height
            union = (x2 - x1) * (y2 - y1) + area - intersection
            iou = tl.div_rn(intersection, tl.maximum(union, _MIN_UNION))
            if MARK:
                marked |= iou >= tl.maximum(
                    tl.load(object_iou + row) * tie_factor, _MIN_CLOSEST_IOU
                )
            else:
                slot = tl.where(iou > best, row - first_row, slot)
                best = tl.maximum(best, iou)
                tl.atomic_max(object_iou + row, tl.max(iou), sem="relaxed")
        row += 1
    if MARK:
        tl.store(closest + image * num_candidates + index, marked.to(tl.int8), mask=in_range)
    else:
        tl.store(best_iou + image * num_candidates + index, best, mask=in_range)
        tl.store(best_slot + image * num_candidates + index, slot, mask=in_range)


def best_overlaps(
    objects: Tensor, valid: Tensor, candidates: Tensor, mark_closest: bool
) -> Overlaps:
    """See `detbench.ops.overlaps.best_overlaps`."""
    images, num_slots = valid.shape
    num_candidates = candidates.shape[1]
    best_iou = candidates.new_empty(images, num_candidates)
    best_slot = torch.empty_like(best_iou, dtype=torch.long)
    closest = torch.zeros_like(best_iou, dtype=torch.int8)
    object_iou = candidates.new_full(valid.shape, -1)
    # All images may share one set of candidates, as they do anchors.
    image_stride = 4 * num_candidates if len(candidates) > 1 else 0
    launch = partial(
        walk_objects[triton.cdiv(num_candidates, _BLOCK), images],
        objects.contiguous(),
        valid.to(torch.int8).contiguous(),
        used_slots(valid),
        candidates.contiguous(),
        best_iou,
        best_slot,
        closest,
        object_iou,
        num_slots,
        num_candidates,
        image_stride,
        TIE_FACTOR,
        BLOCK=_BLOCK,
        # Without fused multiply-adds, each IoU equals PyTorch's bit for bit.
        enable_fp_fusion=False,
    )
    launch(MARK=False)
    if mark_closest:
        launch(MARK=True)
    return best_iou, best_slot, closest.bool(), object_iou
