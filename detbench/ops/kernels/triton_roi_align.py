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
    """Average the table's pixels into a bin or, with `BACKWARD`, spread its gradient over them."""
    roi = tl.program_id(0).to(tl.int64)
    bin_index = tl.program_id(1)
    channel = tl.arange(0, LANES)
    in_range = channel < CHANNELS
    map_start = tl.load(maps + roi * 3)
    height = tl.load(maps + roi * 3 + 1).to(tl.int32)
    width = tl.load(maps + roi * 3 + 2).to(tl.int32)
    left = tl.load(windows + roi * 4)
    top = tl.load(windows + roi * 4 + 1)
    step_x = tl.load(windows + roi * 4 + 2) / (SIZE * RATIO)
    step_y = tl.load(windows + roi * 4 + 3) / (SIZE * RATIO)
    bin_pointers = bins + (roi * SIZE * SIZE + bin_index) * CHANNELS + channel
    if BACKWARD:
        value = tl.load(bin_pointers, mask=in_range, other=0.0).to(tl.float32)
    else:
        value = tl.zeros([LANES], tl.float32)
    for sample in tl.static_range(RATIO * RATIO):
        y = top + (bin_index // SIZE * RATIO + sample // RATIO + 0.5) * step_y
        x = left + (bin_index % SIZE * RATIO + sample % RATIO + 0.5) * step_x
        inside = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
        y = tl.where(inside, tl.minimum(tl.maximum(y, 0.0), height - 1.0), 0.0)
        x = tl.where(inside, tl.minimum(tl.maximum(x, 0.0), width - 1.0), 0.0)
        row = y.to(tl.int32)
        column = x.to(tl.int32)
        # The four pixels around the sample lie `corner // 2` down and `corner % 2` across.
        for corner in tl.static_range(4):
            weight_y = y - row if corner // 2 else 1 - (y - row)
            weight_x = x - column if corner % 2 else 1 - (x - column)
            weight = tl.where(inside, weight_y * weight_x / (RATIO * RATIO), 0.0)
            corner_row = tl.minimum(row + corner // 2, height - 1)
            corner_column = tl.minimum(column + corner % 2, width - 1)
            pixel_pointers = (
                table + (map_start + corner_row * width + corner_column) * CHANNELS + channel
            )
            if BACKWARD:
                tl.atomic_add(pixel_pointers, value * weight, mask=in_range, sem="relaxed")
            else:
                value += tl.load(pixel_pointers, mask=in_range, other=0.0).to(tl.float32) * weight
    if not BACKWARD:
        tl.store(bin_pointers, value, mask=in_range)


def _launch(
    table: Tensor, windows: Tensor, maps: Tensor, bins: Tensor, ratio: int, *, backward: bool
) -> None:
    num_rois, size, _, channels = bins.shape
    visit_bin[num_rois, size * size](
        table,
        windows.contiguous(),
        maps.contiguous(),
        bins,
        SIZE=size,
        RATIO=ratio,
        CHANNELS=channels,
        LANES=triton.next_power_of_2(channels),
        BACKWARD=backward,
        num_warps=2 if backward else 1,
    )


def roi_align_forward(
    table: Tensor, windows: list[Tensor], maps: list[Tensor], sizes: list[int], ratios: list[int]
) -> list[Tensor]:
    """See `detbench.ops.roi_align.roi_align_forward`."""
    results = []
    for head_windows, head_maps, size, ratio in zip(windows, maps, sizes, ratios, strict=True):
        bins = table.new_empty(len(head_windows), size, size, table.shape[1])
        _launch(table.contiguous(), head_windows, head_maps, bins, ratio, backward=False)
        results.append(bins)
    return results


def roi_align_backward(
    grads: list[Tensor], windows: list[Tensor], maps: list[Tensor], pixels: int, ratios: list[int]
) -> Tensor:
    """See `detbench.ops.roi_align.roi_align_backward`."""
    table_grad = grads[0].new_zeros(pixels, grads[0].shape[3], dtype=torch.float32)
    for grad, head_windows, head_maps, ratio in zip(grads, windows, maps, ratios, strict=True):
        _launch(table_grad, head_windows, head_maps, grad.contiguous(), ratio, backward=True)
    return table_grad
