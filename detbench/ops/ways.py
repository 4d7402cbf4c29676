"""The two ways to run one model. The engine picks one for each batch, and passes it in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from detbench.ops import kernels
from detbench.ops.nms import nms_mask
from detbench.ops.roi_align import Request, roi_align_by_level
from detbench.structures import Pyramid


@dataclass(frozen=True)
class Way:
    nms: Callable[[Tensor, Tensor, float], Tensor]
    roi_align: Callable[[Pyramid, list[Request]], list[Tensor]]
    # Takes a [B, S] mask of slots. Returns the flat indices of the slots that a head runs on,
    # and which of those are real, or None if all are.
    rows: Callable[[Tensor], tuple[Tensor, Tensor | None]]


def _real_rows(valid: Tensor) -> tuple[Tensor, None]:
    return valid.flatten().nonzero()[:, 0], None


def _all_rows(valid: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(valid.numel(), device=valid.device), valid.flatten()


def _plain_roi_align(pyramid: Pyramid, requests: list[Request]) -> list[Tensor]:
    # On a CPU, the kernel's twin is several times faster than torchvision's operator.
    twin = [pyramid.pixels.is_cpu and pooling.ratio > 0 for _, pooling in requests]
    if any(twin) != all(twin):
        return [_plain_roi_align(pyramid, [request])[0] for request in requests]
    return (kernels.roi_align_at_once if twin[0] else roi_align_by_level)(pyramid, requests)


def _fast_nms(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    return torch.ops.detbench.nms_mask(boxes, valid, threshold)


PLAIN = Way(nms_mask, _plain_roi_align, _real_rows)
"""Drops padded RoIs before the heads, so shapes depend on the data."""

FAST = Way(_fast_nms, kernels.roi_align_at_once, _all_rows)
"""Keeps every shape fixed, and never waits for the host."""

PORTABLE = Way(nms_mask, roi_align_by_level, _all_rows)
"""Uses only operators that ONNX has."""
