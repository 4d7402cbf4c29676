"""Multi-level ROIAlign on a channels-last table of pixels, as small matrix products.

A program takes 8x8 bins of one RoI, and walks the pixels under them. Each pixel is then read, or
added to, once, however many samples fall beside it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SIDE = tl.constexpr(8)  # of a program's bins
_PIXELS = tl.constexpr(32)  # at a time
_LANES = 256  # channels of a program, at most


@triton.jit
def _onto_map(at: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.where(at > 0, at, 0.0), length - 1.0)  # NaN becomes 0.


@triton.jit
def _reach(low: tl.tensor, high: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the first pixel that samples between two places read, and how many they do."""
    first = _onto_map(tl.minimum(low, high), length).to(tl.int32)
    last = _onto_map(tl.maximum(low, high) + 1, length).to(tl.int32)
    return first, last - first + 1


@triton.jit
def _shares(
    pixels: tl.tensor,
    bins: tl.tensor,
    origin: tl.tensor,
    step: tl.tensor,
    length: tl.tensor,
    RATIO: tl.constexpr,
) -> tl.tensor:
    """Return [pixels, bins]: along one axis, each pixel's weight in each bin's mean."""
    total = tl.zeros([_PIXELS, _SIDE * _SIDE], tl.float32)
    for sample in tl.static_range(RATIO):
        at = origin + (bins * RATIO + sample + 0.5) * step
        at = tl.where((at >= -1) & (at <= length), _onto_map(at, length), -1.0)
        total += tl.maximum(1 - tl.abs(at[None, :] - pixels[:, None]), 0.0)
    return total * (1 / RATIO)


@triton.jit
def visit_bins(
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
    """Average the table's pixels into bins or, backward, spread the bins over them."""
    roi, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(SIZE, _SIDE)
    bin_y, bin_x = tl.program_id(1) // blocks * _SIDE, tl.program_id(1) % blocks * _SIDE
    channel = (tl.program_id(2) * LANES + tl.arange(0, LANES))[None, :]
    height = tl.load(maps + roi * 3 + 1).to(tl.int32)
    width = tl.load(maps + roi * 3 + 2).to(tl.int32)
    table += tl.load(maps + roi * 3) * CHANNELS
    left, top = tl.load(windows + roi * 4), tl.load(windows + roi * 4 + 1)
    step_x = tl.load(windows + roi * 4 + 2) / (SIZE * RATIO)
    step_y = tl.load(windows + roi * 4 + 3) / (SIZE * RATIO)
    end_y, end_x = tl.minimum(bin_y + _SIDE, SIZE), tl.minimum(bin_x + _SIDE, SIZE)
    first_y, rows = _reach(
        top + (bin_y * RATIO + 0.5) * step_y, top + (end_y * RATIO - 0.5) * step_y, height
    )
    first_x, columns = _reach(
        left + (bin_x * RATIO + 0.5) * step_x, left + (end_x * RATIO - 0.5) * step_x, width
    )
    cells = tl.arange(0, _SIDE * _SIDE)
    cell_y, cell_x = bin_y + cells // _SIDE, bin_x + cells % _SIDE
    own = bins + ((roi * SIZE + cell_y) * SIZE + cell_x)[:, None] * CHANNELS + channel
    real = ((cell_y < SIZE) & (cell_x < SIZE))[:, None] & (channel < CHANNELS)
    count = rows * columns
    if BACKWARD:
        values = tl.load(own, mask=real, other=0.0)
        count *= tl.max((values != 0).to(tl.int32))  # A padded slot has no gradient to spread.
    else:
        values = tl.zeros([_SIDE * _SIDE, LANES], tl.float32)
    for done in range(0, count, _PIXELS):
        pixel = done + tl.arange(0, _PIXELS)
        y, x = first_y + pixel // columns, first_x + pixel % columns
        weights = _shares(y, cell_y, top, step_y, height, RATIO)
        weights *= _shares(x, cell_x, left, step_x, width, RATIO)
        weights = weights.to(bins.dtype.element_ty)
        at = table + (y * width + x)[:, None] * CHANNELS + channel
        live = (pixel < count)[:, None] & (channel < CHANNELS)
        if BACKWARD:
            spread = tl.dot(weights, values, input_precision="ieee")
            tl.atomic_add(at, spread, mask=live, sem="relaxed")
        else:
            read = tl.load(at, mask=live, other=0.0)
            values = tl.dot(tl.trans(weights), read, values, input_precision="ieee")
    if not BACKWARD:
        tl.store(own, values, mask=real)


def _launch(
    table: Tensor, windows: Tensor, maps: Tensor, bins: Tensor, ratio: int, *, backward: bool
) -> None:
    rois, size, _, channels = bins.shape
    lanes = min(max(triton.next_power_of_2(channels), 16), _LANES // bins.itemsize * 2)
    grid = rois, triton.cdiv(size, _SIDE.value) ** 2, triton.cdiv(channels, lanes)
    constants = size, ratio, channels, lanes, backward
    visit_bins[grid](table, windows.contiguous(), maps.contiguous(), bins, *constants)


def pool(
    table: Tensor, windows: list[Tensor], maps: list[Tensor], sizes: list[int], ratios: list[int]
) -> list[Tensor]:
    """See `detbench.ops.roi_align.pool`."""
    results = []
    for own, where, size, ratio in zip(windows, maps, sizes, ratios, strict=True):
        results.append(table.new_empty(len(own), size, size, table.shape[1]))
        _launch(table.contiguous(), own, where, results[-1], ratio, backward=False)
    return results


def unpool(
    grads: list[Tensor], windows: list[Tensor], maps: list[Tensor], pixels: int, ratios: list[int]
) -> Tensor:
    """See `detbench.ops.roi_align.unpool`."""
    table = grads[0].new_zeros(pixels, grads[0].shape[3], dtype=torch.float32)
    for grad, own, where, ratio in zip(grads, windows, maps, ratios, strict=True):
        _launch(table, own, where, grad.contiguous(), ratio, backward=True)
    return table
