"""Multi-level ROIAlign on a channels-last table of pixels: one program per bin."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def visit_bin(
    table: tl.tensor,
    windows: tl.tensor,
    maps: tl.tensor,
    bins: tl.tensor,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Average the table's pixels into a bin or, backward, spread the bin over them."""
    roi, cell = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channel = tl.arange(0, LANES)
    live = channel < CHANNELS
    start = tl.load(maps + roi * 3)
    height = tl.load(maps + roi * 3 + 1).to(tl.int32)
    width = tl.load(maps + roi * 3 + 2).to(tl.int32)
    left, top = tl.load(windows + roi * 4), tl.load(windows + roi * 4 + 1)
    step_x = tl.load(windows + roi * 4 + 2) / (SIZE * RATIO)
    step_y = tl.load(windows + roi * 4 + 3) / (SIZE * RATIO)
    own = bins + (roi * SIZE * SIZE + cell) * CHANNELS + channel
    if BACKWARD:
        value = tl.load(own, mask=live, other=0.0).to(tl.float32)
    else:
        value = tl.zeros([LANES], tl.float32)
    for sample in tl.static_range(RATIO * RATIO):
        y = top + (cell // SIZE * RATIO + sample // RATIO + 0.5) * step_y
        x = left + (cell % SIZE * RATIO + sample % RATIO + 0.5) * step_x
        inside = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
        y = tl.where(inside, tl.minimum(tl.maximum(y, 0.0), height - 1.0), 0.0)
        x = tl.where(inside, tl.minimum(tl.maximum(x, 0.0), width - 1.0), 0.0)
        row, column = y.to(tl.int32), x.to(tl.int32)
        for corner in tl.static_range(4):
            share_y = y - row if corner // 2 else 1 - (y - row)
            share_x = x - column if corner % 2 else 1 - (x - column)
            weight = tl.where(inside, share_y * share_x / (RATIO * RATIO), 0.0)
            at_row = tl.minimum(row + corner // 2, height - 1)
            at_column = tl.minimum(column + corner % 2, width - 1)
            pixel = table + (start + at_row * width + at_column) * CHANNELS + channel
            if BACKWARD:
                tl.atomic_add(pixel, value * weight, mask=live, sem="relaxed")
            else:
                value += tl.load(pixel, mask=live, other=0.0).to(tl.float32) * weight
    if not BACKWARD:
        tl.store(own, value, mask=live)


def _launch(
    table: Tensor, windows: Tensor, maps: Tensor, bins: Tensor, ratio: int, *, backward: bool
) -> None:
    rois, size, _, channels = bins.shape
    constants = size, ratio, channels, triton.next_power_of_2(channels), backward
    visit_bin[rois, size * size](
        table, windows.contiguous(), maps.contiguous(), bins, *constants, num_warps=1 + backward
    )


def roi_align_forward(
    table: Tensor, windows: list[Tensor], maps: list[Tensor], sizes: list[int], ratios: list[int]
) -> list[Tensor]:
    """See `detbench.ops.roi_align.pool`."""
    results = []
    for own, where, size, ratio in zip(windows, maps, sizes, ratios, strict=True):
        results.append(table.new_empty(len(own), size, size, table.shape[1]))
        _launch(table.contiguous(), own, where, results[-1], ratio, backward=False)
    return results


def roi_align_backward(
    grads: list[Tensor], windows: list[Tensor], maps: list[Tensor], pixels: int, ratios: list[int]
) -> Tensor:
    """See `detbench.ops.roi_align.unpool`."""
    table = grads[0].new_zeros(pixels, grads[0].shape[3], dtype=torch.float32)
    for grad, own, where, ratio in zip(grads, windows, maps, ratios, strict=True):
        _launch(table, own, where, grad.contiguous(), ratio, backward=True)
    return table
