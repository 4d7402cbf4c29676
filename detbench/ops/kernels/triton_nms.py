"""Exact greedy NMS that never waits for the host.

One kernel marks, in 32-bit words, which worse boxes each box overlaps. Another walks each group
a word at a time, and drops what the kept boxes have marked.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 128  # boxes that one program of `mark_overlaps` compares with one word's boxes
_WORD_BITS = tl.constexpr(32)


@triton.jit
def mark_overlaps(
    boxes: tl.tensor, marks: tl.tensor, threshold: float, N: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Fill [groups, N, N / 32] `marks`: a box's row has a bit for each box that it suppresses."""
    group = tl.program_id(0).to(tl.int64)
    word = tl.program_id(2)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    bits = tl.arange(0, _WORD_BITS)
    columns = word * _WORD_BITS + bits
    a = boxes + (group * N + rows[:, None]) * 4
    b = boxes + (group * N + columns[None, :]) * 4
    ax1 = tl.load(a)
    ay1 = tl.load(a + 1)
    ax2 = tl.load(a + 2)
    ay2 = tl.load(a + 3)
    bx1 = tl.load(b)
    by1 = tl.load(b + 1)
    bx2 = tl.load(b + 2)
    by2 = tl.load(b + 3)
    width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0.0)
    height = tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1), 0.0)
    intersection = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    suppresses = (intersection > threshold * union) & (columns[None, :] > rows[:, None])
    packed = tl.sum(suppresses.to(tl.int32) << bits[None, :], 1)
    tl.store(marks + (group * N + rows) * (N // _WORD_BITS) + word, packed)


@triton.jit
def _bitwise_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def sweep(marks: tl.tensor, keep: tl.tensor, N: tl.constexpr) -> None:
    """Fill [groups, N] `keep`, walking each group from its best box to its worst."""
    WORDS: tl.constexpr = N // _WORD_BITS
    group = tl.program_id(0).to(tl.int64)
    words = tl.arange(0, WORDS)
    bits = tl.arange(0, _WORD_BITS)
    dropped = tl.zeros([WORDS], tl.int32)
    for word in range(WORDS):
        word_rows = marks + (group * N + word * _WORD_BITS) * WORDS
        dropped_in_word = tl.sum(tl.where(words == word, dropped, 0))
        # The boxes of a word can drop each other, so they are settled one by one.
        for bit in tl.static_range(_WORD_BITS):
            is_kept = ((dropped_in_word >> bit) & 1) == 0
            dropped_in_word |= tl.where(is_kept, tl.load(word_rows + bit * WORDS + word), 0)
        kept = ((dropped_in_word >> bits) & 1) == 0
        marked = tl.load(word_rows + bits[:, None] * WORDS + words[None, :])
        dropped |= tl.reduce(tl.where(kept[:, None], marked, 0), 0, _bitwise_or)
        tl.store(keep + group * N + word * _WORD_BITS + bits, kept.to(tl.int8))


def nms_mask(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """See `detbench.ops.nms.nms_mask`."""
    groups, count = valid.shape
    padded_count = max(_ROWS, triton.next_power_of_2(count))
    words = padded_count // _WORD_BITS.value
    # Invalid and added boxes are made empty, and so overlap nothing.
    boxes = boxes.masked_fill(~valid[..., None], 0)
    boxes = F.pad(boxes, (0, 0, 0, padded_count - count)).contiguous()
    marks = boxes.new_empty(groups, padded_count, words, dtype=torch.int32)
    keep = boxes.new_empty(groups, padded_count, dtype=torch.int8)
    grid = (groups, padded_count // _ROWS, words)
    mark_overlaps[grid](boxes, marks, threshold, N=padded_count, ROWS=_ROWS)
    sweep[(groups,)](marks, keep, N=padded_count, num_warps=1)
    return (keep[:, :count].bool() & valid).contiguous()
