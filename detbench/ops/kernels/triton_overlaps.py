"""The best overlaps between objects and candidates, with no IoU matrix in memory.

A program holds a block of one image's candidates, and walks that image's real objects.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from detbench.ops.overlaps import TIE, used_slots

_BLOCK = 1024


@triton.jit
def walk_objects(
    objects: tl.tensor,
    valid: tl.tensor,
    used: tl.tensor,
    candidates: tl.tensor,
    best_iou: tl.tensor,
    best_slot: tl.tensor,
    closest: tl.tensor,
    object_iou: tl.tensor,
    slots: int,
    count: int,
    image_stride: int,
    tie: float,
    BLOCK: tl.constexpr,
    MARK: tl.constexpr,
) -> None:
    """Find the best IoUs or, with `MARK`, the candidates that tie with an object's best."""
    image = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    own = candidates + image * image_stride + index * 4
    # The lanes past the end hold an empty box, which overlaps nothing.
    left = tl.load(own, mask=live, other=0.0)
    top = tl.load(own + 1, mask=live, other=0.0)
    right = tl.load(own + 2, mask=live, other=0.0)
    bottom = tl.load(own + 3, mask=live, other=0.0)
    area = (right - left) * (bottom - top)
    best = tl.full([BLOCK], -1.0, tl.float32)
    slot = tl.zeros([BLOCK], tl.int64)
    marked = tl.zeros([BLOCK], tl.int1)
    first = image * slots
    end = first + tl.load(used + image)
    row = first
    while row < end:
        if tl.load(valid + row) != 0:
            x1 = tl.load(objects + row * 4)
            y1 = tl.load(objects + row * 4 + 1)
            x2 = tl.load(objects + row * 4 + 2)
            y2 = tl.load(objects + row * 4 + 3)
            width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
            height = tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
            shared = width * height
            iou = tl.div_rn(shared, tl.maximum((x2 - x1) * (y2 - y1) + area - shared, 1e-9))
            if MARK:
                marked |= iou >= tl.maximum(tl.load(object_iou + row) * tie, 1e-12)
            else:
                slot = tl.where(iou > best, row - first, slot)
                best = tl.maximum(best, iou)
                tl.atomic_max(object_iou + row, tl.max(iou), sem="relaxed")
        row += 1
    if MARK:
        tl.store(closest + image * count + index, marked.to(tl.int8), mask=live)
    else:
        tl.store(best_iou + image * count + index, best, mask=live)
        tl.store(best_slot + image * count + index, slot, mask=live)


def best_overlaps(
    objects: Tensor, valid: Tensor, candidates: Tensor, mark_closest: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `detbench.ops.overlaps.best_overlaps`."""
    images, slots = valid.shape
    count = candidates.shape[1]
    best = candidates.new_empty(images, count)
    slot = torch.empty_like(best, dtype=torch.long)
    closest = torch.zeros_like(best, dtype=torch.int8)
    object_iou = candidates.new_full(valid.shape, -1)
    flags = valid.to(torch.int8).contiguous()
    inputs = objects.contiguous(), flags, used_slots(valid), candidates.contiguous()
    image_stride = 4 * count if len(candidates) > 1 else 0
    arguments = *inputs, best, slot, closest, object_iou, slots, count, image_stride, TIE, _BLOCK
    # Without fused multiply-adds, each IoU has the very bits of PyTorch's.
    launch = walk_objects[triton.cdiv(count, _BLOCK), images]
    launch(*arguments, False, enable_fp_fusion=False)
    if mark_closest:
        launch(*arguments, True, enable_fp_fusion=False)
    return best, slot, closest.bool(), object_iou
