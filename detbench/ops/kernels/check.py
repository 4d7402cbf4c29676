"""Tries the kernels on a device, against their twins on the CPU, before anything relies on them."""

import torch
from torch import Tensor

from detbench.errors import Mismatch
from detbench.ops import kernels, nms, overlaps, roi_align


def check_kernels(device: torch.device, *, training: bool) -> None:
    """Raise Mismatch if a kernel is wrong. Detection needs fewer of them than training."""
    random = torch.Generator().manual_seed(0)
    _check_nms(device, random)
    _check_roi_align(device, random, backward=training)
    if training:
        _check_overlaps(device, random)


def _whole_boxes(count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return two images' boxes, whose areas need no rounding, and which of them are valid."""
    corner = torch.randint(0, 40, (2, count, 2), generator=random).float()
    extent = torch.randint(8, 40, (2, count, 2), generator=random).float()
    return torch.cat([corner, corner + extent], -1), torch.rand(2, count, generator=random) < 0.9


def _check_nms(device: torch.device, random: torch.Generator) -> None:
    boxes, valid = _whole_boxes(300, random)
    threshold = 0.5001  # No ratio of these areas comes near it.
    kept = kernels.nms_mask(boxes.to(device), valid.to(device), threshold)
    if not torch.equal(kept.cpu(), nms.nms_mask(boxes, valid, threshold)):
        raise Mismatch("the NMS kernel keeps other boxes than torchvision")


def _check_overlaps(device: torch.device, random: torch.Generator) -> None:
    objects, valid = _whole_boxes(40, random)
    candidates, _ = _whole_boxes(1500, random)
    found = kernels.best_overlaps(objects.to(device), valid.to(device), candidates.to(device), True)
    expected = overlaps.best_overlaps(objects, valid, candidates, True)
    for ours, theirs in zip(found, expected, strict=True):
        if not torch.allclose(ours.cpu().float(), theirs.float()):
            raise Mismatch("the matcher's kernel differs from its twin")


def _check_roi_align(device: torch.device, random: torch.Generator, *, backward: bool) -> None:
    table = torch.randn(600, 24, generator=random)
    grads = list(torch.randn(2, 20, 7, 7, 24, generator=random))
    windows = list(torch.rand(2, 20, 4, generator=random) * 20 - 2)
    maps = list(torch.tensor([[0, 20, 24], [480, 10, 12]]).repeat(2, 10, 1))

    def moved(tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.to(device) for tensor in tensors]

    found = kernels.roi_align_forward(table.to(device), moved(windows), moved(maps), [7, 7], [2, 2])
    expected = roi_align.roi_align_forward(table, windows, maps, [7, 7], [2, 2])
    if backward:
        found.append(
            kernels.roi_align_backward(moved(grads), moved(windows), moved(maps), 600, [2, 2])
        )
        expected.append(roi_align.roi_align_backward(grads, windows, maps, 600, [2, 2]))
    for ours, theirs in zip(found, expected, strict=True):
        if not torch.allclose(ours.cpu(), theirs, 1e-3, 1e-3):
            raise Mismatch("the ROIAlign kernel differs from its twin")
