"""NMS and ROIAlign as operators of fixed shape, which `torch.compile` and CUDA graphs can hold.

Each runs a Triton kernel on CUDA and its PyTorch twin elsewhere. Triton is imported on first use,
because CPU builds of torch come without it.
"""

from typing import Any

import torch
from torch import Tensor

from detbench.ops import nms, roi_align
from detbench.ops.roi_align import Pooling, RoIs, locate
from detbench.structures import Pyramid

nms_mask = torch.library.custom_op("detbench::nms_mask", nms.nms_mask, mutates_args=())
pool = torch.library.custom_op("detbench::pool", roi_align.pool, mutates_args=())
unpool = torch.library.custom_op("detbench::unpool", roi_align.unpool, mutates_args=())


def roi_align_at_once(pyramid: Pyramid, rois: RoIs, pooling: Pooling) -> Tensor:
    """Pool from all levels in one call. The sampling ratio must be above 0."""
    windows, maps = locate(pyramid, rois, pooling)
    pooled = pool(pyramid.pixels.flatten(0, 1), windows, maps, pooling.size, pooling.ratio)
    return pooled.permute(0, 3, 1, 2)


@nms_mask.register_kernel("cuda")
def _(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    from detbench.ops.kernels import triton_nms

    return triton_nms.nms_mask(boxes, valid, threshold)


@pool.register_kernel("cuda")
def _(table: Tensor, windows: Tensor, maps: Tensor, size: int, ratio: int) -> Tensor:
    from detbench.ops.kernels import triton_roi_align

    return triton_roi_align.pool(table, windows, maps, size, ratio)


@unpool.register_kernel("cuda")
def _(grad: Tensor, windows: Tensor, maps: Tensor, pixels: int, ratio: int) -> Tensor:
    from detbench.ops.kernels import triton_roi_align

    return triton_roi_align.unpool(grad, windows, maps, pixels, ratio)


@nms_mask.register_fake
def _(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    return valid.new_empty(valid.shape)


@pool.register_fake
def _(table: Tensor, windows: Tensor, maps: Tensor, size: int, ratio: int) -> Tensor:
    return table.new_empty(windows.shape[0], size, size, table.shape[1])


@unpool.register_fake
def _(grad: Tensor, windows: Tensor, maps: Tensor, pixels: int, ratio: int) -> Tensor:
    return grad.new_empty(pixels, grad.shape[3], dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    table, windows, maps, _, ctx.ratio = inputs
    ctx.pixels = table.shape[0]
    ctx.save_for_backward(windows, maps)


def _pool_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    windows, maps = ctx.saved_tensors
    return unpool(grad, windows, maps, ctx.pixels, ctx.ratio).to(grad.dtype), None, None, None, None


pool.register_autograd(_pool_backward, setup_context=_remember)
