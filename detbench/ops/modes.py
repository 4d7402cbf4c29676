"""The two ways to run one model. The engine picks one for each batch, and passes it in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from detbench.ops import kernels
from detbench.ops.nms import nms_mask
from detbench.ops.overlaps import best_overlaps
from detbench.ops.roi_align import Request, roi_align_by_level
from detbench.structures import Pyramid


@dataclass(frozen=True)
class ExecutionMode:
    nms: Callable[[Tensor, Tensor, float], Tensor]
    roi_align: Callable[[Pyramid, list[Request]], list[Tensor]]
    # Takes a [B, S] mask of slots. Returns the flat indices of the slots that a head runs on,
    # and which of those are real, or None if all are.
    rows: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    best_overlaps: Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor, Tensor, Tensor]]
    pads_candidates: bool = False  # In detection, every image gets the same number of them.

    def candidates(self, scores: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, column and score of each wanted entry of a matrix.

        With `pads_candidates`, the others are returned too, with a score of -1.
        """
        if not self.pads_candidates:
            row, column = wanted.nonzero(as_tuple=True)
            return row, column, scores[row, column]
        index = torch.arange(scores.numel(), device=scores.device)
        columns = scores.shape[1]
        return index // columns, index % columns, scores.masked_fill(~wanted, -1).flatten()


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


def _fast_overlaps(*arguments: Tensor | bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return torch.ops.detbench.best_overlaps(*arguments)


PLAIN = ExecutionMode(nms_mask, _plain_roi_align, _real_rows, best_overlaps)
"""Drops padded RoIs before the heads, so shapes depend on the data."""

FAST = ExecutionMode(
    _fast_nms, kernels.roi_align_at_once, _all_rows, _fast_overlaps, pads_candidates=True
)
"""Keeps every shape fixed, and never waits for the host."""

PORTABLE = ExecutionMode(nms_mask, roi_align_by_level, _all_rows, best_overlaps)
"""Uses only operators that ONNX has."""
