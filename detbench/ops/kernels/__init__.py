"""NMS, ROIAlign and matching as operators of fixed shape, for `torch.compile` and CUDA graphs.

Each runs a Triton kernel on CUDA and its reference implementation elsewhere. Triton is imported on
first use, because CPU builds of torch come without it. Triton launches on the current GPU, which in
a `Predictor` need not be the one that holds the tensors, so each launch selects its device.
"""

from typing import Any

import torch
from torch import Tensor

from detbench.ops import nms, overlaps, roi_align
from detbench.ops.roi_align import PoolRequest, project_rois
from detbench.structures import Pyramid

nms_mask = torch.library.custom_op("detbench::nms_mask", nms.nms_mask, mutates_args=())
roi_align_forward = torch.library.custom_op(
    "detbench::roi_align_forward", roi_align.roi_align_forward, mutates_args=()
)
roi_align_backward = torch.library.custom_op(
    "detbench::roi_align_backward", roi_align.roi_align_backward, mutates_args=()
)
best_overlaps = torch.library.custom_op(
    "detbench::best_overlaps", overlaps.best_overlaps, mutates_args=()
)


def roi_align_at_once(pyramid: Pyramid, requests: list[PoolRequest]) -> list[Tensor]:
    """Pool for all heads and levels in one call, so that one table gathers all their gradients.

    The sampling ratios must be above 0.
    """
    windows = []
    maps = []
    for rois, pooling in requests:
        head_windows, head_maps = project_rois(pyramid, rois, pooling)
        windows.append(head_windows)
        maps.append(head_maps)
    sizes = [pooling.size for _, pooling in requests]
    ratios = [pooling.ratio for _, pooling in requests]
    pooled = roi_align_forward(pyramid.pixels.flatten(0, 1), windows, maps, sizes, ratios)
    return [features.permute(0, 3, 1, 2) for features in pooled]


@nms_mask.register_kernel("cuda")
def _nms_mask_cuda(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    from detbench.ops.kernels import triton_nms

    with torch.cuda.device_of(boxes):
        return triton_nms.nms_mask(boxes, valid, threshold)


@nms_mask.register_fake
def _nms_mask_fake(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    return valid.new_empty(valid.shape)


@best_overlaps.register_kernel("cuda")
def _best_overlaps_cuda(
    objects: Tensor, valid: Tensor, candidates: Tensor, mark_closest: bool
) -> overlaps.Overlaps:
    from detbench.ops.kernels import triton_overlaps

    with torch.cuda.device_of(objects):
        return triton_overlaps.best_overlaps(objects, valid, candidates, mark_closest)


@best_overlaps.register_fake
def _best_overlaps_fake(
    objects: Tensor, valid: Tensor, candidates: Tensor, mark_closest: bool
) -> overlaps.Overlaps:
    shape = (valid.shape[0], candidates.shape[1])
    return (
        candidates.new_empty(shape),
        candidates.new_empty(shape, dtype=torch.long),
        candidates.new_empty(shape, dtype=torch.bool),
        candidates.new_empty(valid.shape),
    )


@roi_align_forward.register_kernel("cuda")
def _roi_align_forward_cuda(
    table: Tensor, windows: list[Tensor], maps: list[Tensor], sizes: list[int], ratios: list[int]
) -> list[Tensor]:
    from detbench.ops.kernels import triton_roi_align

    with torch.cuda.device_of(table):
        return triton_roi_align.roi_align_forward(table, windows, maps, sizes, ratios)


@roi_align_forward.register_fake
def _roi_align_forward_fake(
    table: Tensor, windows: list[Tensor], maps: list[Tensor], sizes: list[int], ratios: list[int]
) -> list[Tensor]:
    return [
        table.new_empty(head_windows.shape[0], size, size, table.shape[1])
        for head_windows, size in zip(windows, sizes, strict=True)
    ]


@roi_align_backward.register_kernel("cuda")
def _roi_align_backward_cuda(
    grads: list[Tensor], windows: list[Tensor], maps: list[Tensor], pixels: int, ratios: list[int]
) -> Tensor:
    from detbench.ops.kernels import triton_roi_align

    with torch.cuda.device_of(grads[0]):
        return triton_roi_align.roi_align_backward(grads, windows, maps, pixels, ratios)


@roi_align_backward.register_fake
def _roi_align_backward_fake(
    grads: list[Tensor], windows: list[Tensor], maps: list[Tensor], pixels: int, ratios: list[int]
) -> Tensor:
    return grads[0].new_empty(pixels, grads[0].shape[3], dtype=torch.float32)


def _save_roi_align_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    table, windows, maps, _, ratios = inputs
    ctx.pixels = table.shape[0]
    ctx.ratios = ratios
    ctx.save_for_backward(*windows, *maps)


def _roi_align_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """Return a gradient for each input of `roi_align_forward`. Only the table has one."""
    num_heads = len(grads)
    saved = list(ctx.saved_tensors)
    windows = saved[:num_heads]
    maps = saved[num_heads:]
    table_grad = roi_align_backward(grads, windows, maps, ctx.pixels, ctx.ratios)
    no_grads = [None] * num_heads
    return table_grad.to(grads[0].dtype), no_grads, no_grads, None, None


roi_align_forward.register_autograd(_roi_align_gradients, setup_context=_save_roi_align_inputs)
