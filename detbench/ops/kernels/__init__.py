"""NMS, ROIAlign and matching as operators of fixed shape, for `torch.compile` and CUDA graphs.

Each runs a Triton kernel on CUDA and its PyTorch twin elsewhere. Triton is imported on first use,
because CPU builds of torch come without it. It launches on the current GPU, which in a `Predictor`
need not be the tensors'.
"""

from typing import Any

import torch
from torch import Tensor

from detbench.ops import nms, overlaps, roi_align
from detbench.ops.roi_align import Request, locate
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


def roi_align_at_once(pyramid: Pyramid, requests: list[Request]) -> list[Tensor]:
    """Pool for all heads and levels in one call, so that one table gathers all their gradients.

    The sampling ratios must be above 0.
    """
    places, grids = [locate(pyramid, *x) for x in requests], [x[1] for x in requests]
    windows, maps = [x[0] for x in places], [x[1] for x in places]
    sizes, ratios = [x.size for x in grids], [x.ratio for x in grids]
    pooled = roi_align_forward(pyramid.pixels.flatten(0, 1), windows, maps, sizes, ratios)
    return [x.permute(0, 3, 1, 2) for x in pooled]


@nms_mask.register_kernel("cuda")
def _(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    from detbench.ops.kernels import triton_nms

    with torch.cuda.device_of(boxes):
        return triton_nms.nms_mask(boxes, valid, threshold)


@roi_align_forward.register_kernel("cuda")
def _(*arguments: Any) -> list[Tensor]:
    from detbench.ops.kernels import triton_roi_align

    with torch.cuda.device_of(arguments[0]):
        return triton_roi_align.roi_align_forward(*arguments)


@roi_align_backward.register_kernel("cuda")
def _(*arguments: Any) -> Tensor:
    from detbench.ops.kernels import triton_roi_align

    with torch.cuda.device_of(arguments[0][0]):
        return triton_roi_align.roi_align_backward(*arguments)


@best_overlaps.register_kernel("cuda")
def _(*arguments: Any) -> tuple[Tensor, ...]:
    from detbench.ops.kernels import triton_overlaps

    with torch.cuda.device_of(arguments[0]):
        return triton_overlaps.best_overlaps(*arguments)


@best_overlaps.register_fake
def _(objects: Tensor, valid: Tensor, candidates: Tensor, mark_closest: bool) -> tuple[Tensor, ...]:
    shape = valid.shape[0], candidates.shape[1]
    return (
        candidates.new_empty(shape),
        candidates.new_empty(shape, dtype=torch.long),
        candidates.new_empty(shape, dtype=torch.bool),
        candidates.new_empty(valid.shape),
    )


@nms_mask.register_fake
def _(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    return valid.new_empty(valid.shape)


@roi_align_forward.register_fake
def _(table: Tensor, windows: Any, maps: Any, sizes: list[int], ratios: Any) -> list[Tensor]:
    pairs = zip(windows, sizes, strict=True)
    return [table.new_empty(x.shape[0], size, size, table.shape[1]) for x, size in pairs]


@roi_align_backward.register_fake
def _(grads: list[Tensor], windows: Any, maps: Any, pixels: int, ratios: Any) -> Tensor:
    return grads[0].new_empty(pixels, grads[0].shape[3], dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    table, windows, maps, _, ctx.ratios = inputs
    ctx.pixels = table.shape[0]
    ctx.save_for_backward(*windows, *maps)


def _pool_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    saved, none = list(ctx.saved_tensors), [None] * len(grads)
    table = roi_align_backward(
        grads, saved[: len(grads)], saved[len(grads) :], ctx.pixels, ctx.ratios
    )
    return table.to(grads[0].dtype), none, none, None, None


roi_align_forward.register_autograd(_pool_backward, setup_context=_remember)
