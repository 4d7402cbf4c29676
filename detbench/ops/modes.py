"""The modes in which one model can run. The caller picks one for each batch, and passes it in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from detbench.ops import bicubic, kernels
from detbench.ops.nms import nms_mask
from detbench.ops.overlaps import Overlaps, best_overlaps
from detbench.ops.roi_align import PoolRequest, roi_align_by_level
from detbench.structures import Pyramid


@dataclass(frozen=True)
class ExecutionMode:
    """The operations whose implementation differs between the modes."""

    nms: Callable[[Tensor, Tensor, float], Tensor]
    roi_align: Callable[[Pyramid, list[PoolRequest]], list[Tensor]]
    # Takes a [B, S] mask of slots. Returns the flat indices of the slots that a head runs on,
    # and which of those are real, or None if all are.
    select_rows: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    best_overlaps: Callable[[Tensor, Tensor, Tensor, bool], Overlaps]
    heatmap_peaks: Callable[[Tensor, Tensor], Tensor] = bicubic.heatmap_peaks
    pads_candidates: bool = False  # In detection, every image gets equally many candidates.

    def candidates(self, scores: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, column and score of each wanted entry of a matrix.

        With `pads_candidates`, the others are returned too, with a score of -1.
        """
        if not self.pads_candidates:
            row, column = wanted.nonzero(as_tuple=True)
            return row, column, scores[row, column]
        index = torch.arange(scores.numel(), device=scores.device)
        row = index // scores.shape[1]
        column = index % scores.shape[1]
        return row, column, scores.masked_fill(~wanted, -1).flatten()


def _valid_rows(valid: Tensor) -> tuple[Tensor, None]:
    return valid.flatten().nonzero()[:, 0], None


def all_rows(valid: Tensor) -> tuple[Tensor, Tensor]:
    """Select every slot, as a mode's `select_rows`."""
    return torch.arange(valid.numel(), device=valid.device), valid.flatten()


def _plain_roi_align(pyramid: Pyramid, requests: list[PoolRequest]) -> list[Tensor]:
    """Pool with the kernel's reference implementation on a CPU, and else with torchvision.

    On a CPU, the former is several times faster. It needs a fixed sampling ratio.
    """
    suits_reference = [pyramid.pixels.is_cpu and pooling.ratio > 0 for _, pooling in requests]
    if all(suits_reference):
        return kernels.roi_align_at_once(pyramid, requests)
    if not any(suits_reference):
        return roi_align_by_level(pyramid, requests)
    return [_plain_roi_align(pyramid, [request])[0] for request in requests]


def _fast_nms(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    return torch.ops.detbench.nms_mask(boxes, valid, threshold)


def _fast_overlaps(
    objects: Tensor, valid: Tensor, candidates: Tensor, mark_closest: bool
) -> Overlaps:
    return torch.ops.detbench.best_overlaps(objects, valid, candidates, mark_closest)


PLAIN = ExecutionMode(
    nms=nms_mask,
    roi_align=_plain_roi_align,
    select_rows=_valid_rows,
    best_overlaps=best_overlaps,
)
"""Drops padded RoIs before the heads, so shapes depend on the data."""

FAST = ExecutionMode(
    nms=_fast_nms,
    roi_align=kernels.roi_align_at_once,
    select_rows=all_rows,
    best_overlaps=_fast_overlaps,
    pads_candidates=True,
)
"""Keeps every shape fixed, and never waits for the host."""
