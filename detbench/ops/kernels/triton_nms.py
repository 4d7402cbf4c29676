"""Exact greedy NMS without a visit to the host.

One kernel marks, in 32-bit words, which worse boxes each box overlaps. Another walks each group
a word at a time, and drops what the kept boxes have marked.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 128


@triton.jit
def mark_overlaps(
    boxes: tl.tensor, marks: tl.tensor, threshold: float, N: tl.constexpr, ROWS: tl.constexpr
) -> None:
    group, word = tl.program_id(0).to(tl.int64), tl.program_id(2)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    bits = tl.arange(0, 32)
    columns = word * 32 + bits
    a = boxes + (group * N + rows[:, None]) * 4
    b = boxes + (group * N + columns[None, :]) * 4
    ax1, ay1, ax2, ay2 = tl.load(a), tl.load(a + 1), tl.load(a + 2), tl.load(a + 3)
    bx1, by1, bx2, by2 = tl.load(b), tl.load(b + 1), tl.load(b + 2), tl.load(b + 3)
    width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0.0)
    height = tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1), 0.0)
    shared = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    overlaps = (shared > threshold * union) & (columns[None, :] > rows[:, None])
    packed = tl.sum(overlaps.to(tl.int32) << bits[None, :], 1)
    tl.store(marks + (group * N + rows) * (N // 32) + word, packed)


@triton.jit
def _bitwise_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def sweep(marks: tl.tensor, keep: tl.tensor, N: tl.constexpr) -> None:
    group = tl.program_id(0).to(tl.int64)
    words, bits = tl.arange(0, N // 32), tl.arange(0, 32)
    dropped = tl.zeros([N // 32], tl.int32)
    for word in range(N // 32):
        block = marks + (group * N + word * 32) * (N // 32)
        # The 32 boxes of a word can drop each other, so they are settled one by one.
        gone = tl.sum(tl.where(words == word, dropped, 0))
        for bit in tl.static_range(32):
            gone |= tl.where(((gone >> bit) & 1) == 0, tl.load(block + bit * (N // 32) + word), 0)
        kept = ((gone >> bits) & 1) == 0
        marked = tl.load(block + bits[:, None] * (N // 32) + words[None, :])
        dropped |= tl.reduce(tl.where(kept[:, None], marked, 0), 0, _bitwise_or)
        tl.store(keep + group * N + word * 32 + bits, kept.to(tl.int8))


def nms_mask(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """See `detbench.ops.nms.nms_mask`."""
    groups, count = valid.shape
    padded = max(_ROWS, triton.next_power_of_2(count))
    # An empty box overlaps nothing.
    boxes = F.pad(boxes.masked_fill(~valid[..., None], 0), (0, 0, 0, padded - count)).contiguous()
    marks = boxes.new_empty(groups, padded, padded // 32, dtype=torch.int32)
    keep = boxes.new_empty(groups, padded, dtype=torch.int8)
    mark_overlaps[groups, padded // _ROWS, padded // 32](boxes, marks, threshold, padded, _ROWS)
    sweep[(groups,)](marks, keep, padded, num_warps=1)
    return (keep[:, :count].bool() & valid).contiguous()
