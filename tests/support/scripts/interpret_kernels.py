"""Runs the Triton kernels against their twins. Triton reads TRITON_INTERPRET when imported."""

import torch

from detbench.ops import nms, overlaps, roi_align
from detbench.ops.kernels import triton_nms, triton_overlaps, triton_roi_align

torch.manual_seed(0)
for count, threshold in [(5, 0.3), (128, 0.5), (200, 0.7)]:
    corner = torch.rand(2, count, 2) * count**0.5 * 2
    boxes = torch.cat([corner, corner + 10 + torch.rand_like(corner) * 10], -1)
    valid = torch.rand(2, count) < 0.8
    boxes[~valid] = torch.nan
    expected = nms.nms_mask(boxes, valid, threshold)
    assert 0 < expected.sum() < valid.sum()
    assert torch.equal(triton_nms.nms_mask(boxes, valid, threshold), expected)

maps = torch.tensor([[0, 10, 12], [120, 5, 6]]).repeat(3, 1)
for channels, sizes, ratios in [(16, [3, 2], [2, 1]), (5, [2], [3])]:
    table, grads = torch.randn(150, channels), [torch.randn(6, x, x, channels) for x in sizes]
    windows = [torch.rand(6, 4) * 10 - torch.tensor([3, 3, 0, 0]) for _ in sizes]
    for name, values, extent in [
        ("roi_align_forward", table, sizes),
        ("roi_align_backward", grads, 150),
    ]:
        ours, plain = (
            getattr(x, name)(values, windows, [maps] * len(sizes), extent, ratios)
            for x in (triton_roi_align, roi_align)
        )
        assert sum(x.abs().sum() for x in plain) > 0
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)

valid = torch.tensor([[1, 0, 1, 1, 0, 0], [0] * 6, [1] * 6]).bool()
objects = (torch.rand(3, 6, 2, 2) * 20).cumsum(2).flatten(2)
objects[~valid] = torch.nan
objects[2, 4] = objects[2, 1]  # Of two equal objects, the first is the match.
for images, count, mark_closest in [(1, 1100, True), (3, 50, True), (3, 50, False)]:
    candidates = (torch.rand(images, count, 2, 2) * 20).cumsum(2).flatten(2)
    ours, plain = (
        x.best_overlaps(objects, valid, candidates, mark_closest)
        for x in (triton_overlaps, overlaps)
    )
    assert plain[2].any() == mark_closest
    torch.testing.assert_close(ours, plain, atol=0, rtol=0)
print("kernels agree")
