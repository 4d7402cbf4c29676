"""Checks the kernels on a device against their reference implementations on the CPU."""

import torch
from torch import Tensor

from detbench.errors import Mismatch
from detbench.ops import kernels, nms, overlaps, roi_align


def check_kernels(device: torch.device, *, training: bool) -> None:
    """Raise Mismatch if a kernel is wrong. Detection needs fewer of them than training."""
    generator = torch.Generator().manual_seed(0)
    _check_nms(device, generator)
    _check_roi_align(device, generator, backward=training)
    if training:
        _check_overlaps(device, generator)


def _integer_boxes(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return two images' boxes, whose areas need no rounding, and which of them are valid."""
    corner = torch.randint(0, 40, (2, count, 2), generator=generator).float()
    extent = torch.randint(8, 40, (2, count, 2), generator=generator).float()
    valid = torch.rand(2, count, generator=generator) < 0.9
    return torch.cat([corner, corner + extent], -1), valid


def _check_nms(device: torch.device, generator: torch.Generator) -> None:
    boxes, valid = _integer_boxes(300, generator)
    threshold = 0.5001  # No ratio of these areas comes near it.
    kept = kernels.nms_mask(boxes.to(device), valid.to(device), threshold)
    if not torch.equal(kept.cpu(), nms.nms_mask(boxes, valid, threshold)):
        raise Mismatch("the NMS kernel keeps other boxes than torchvision")


def _check_overlaps(device: torch.device, generator: torch.Generator) -> None:
    objects, valid = _integer_boxes(40, generator)
    candidates, _ = _integer_boxes(1500, generator)
    results = kernels.best_overlaps(
        objects.to(device), valid.to(device), candidates.to(device), True
    )
    expected = overlaps.best_overlaps(objects, valid, candidates, True)
    for result, reference in zip(results, expected, strict=True):
        if not torch.allclose(result.cpu().float(), reference.float()):
            raise Mismatch("the matcher's kernel differs from its reference implementation")


def _check_roi_align(device: torch.device, generator: torch.Generator, *, backward: bool) -> None:
    # Two heads pool 20 RoIs each, from maps of 20x24 and 10x12. Some RoIs cross the borders.
    pixels = 20 * 24 + 10 * 12
    channels = 24
    sizes = [7, 7]
    ratios = [2, 2]
    table = torch.randn(pixels, channels, generator=generator)
    grads = list(torch.randn(2, 20, 7, 7, channels, generator=generator))
    windows = list(torch.rand(2, 20, 4, generator=generator) * 20 - 2)
    maps = list(torch.tensor([[0, 20, 24], [20 * 24, 10, 12]]).repeat(2, 10, 1))

    def moved(tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.to(device) for tensor in tensors]

    results = kernels.roi_align_forward(
        table.to(device), moved(windows), moved(maps), sizes, ratios
    )
    expected = roi_align.roi_align_forward(table, windows, maps, sizes, ratios)
    if backward:
        grad = kernels.roi_align_backward(moved(grads), moved(windows), moved(maps), pixels, ratios)
        results.append(grad)
        expected.append(roi_align.roi_align_backward(grads, windows, maps, pixels, ratios))
    for result, reference in zip(results, expected, strict=True):
        if not torch.allclose(result.cpu(), reference, rtol=1e-3, atol=1e-3):
            raise Mismatch("the ROIAlign kernel differs from its reference implementation")
