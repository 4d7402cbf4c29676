"""Tries the kernels on a device before anything relies on them."""

import torch

from detbench.ops import kernels, nms


class Mismatch(Exception):
    """The fast way computes something else than the plain way."""


def check_kernels(device: torch.device) -> None:
    """Compare the operators on the device with their twins on the CPU."""
    random = torch.Generator().manual_seed(0)
    # Whole-numbered boxes, and a threshold that no ratio of their areas comes near.
    corner = torch.randint(0, 40, (2, 300, 2), generator=random).float()
    extent = torch.randint(8, 40, (2, 300, 2), generator=random).float()
    boxes = torch.cat([corner, corner + extent], -1)
    valid = torch.rand(2, 300, generator=random) < 0.9
    kept = kernels.nms_mask(boxes.to(device), valid.to(device), 0.5001)
    if not torch.equal(kept.cpu(), nms.nms_mask(boxes, valid, 0.5001)):
        raise Mismatch("the NMS kernel keeps other boxes than torchvision")

    table, grad = (torch.randn(x, generator=random) for x in ((600, 24), (40, 9, 9, 24)))
    windows = torch.rand(40, 4, generator=random) * 20 - 2
    maps = torch.tensor([[0, 20, 24], [480, 10, 12]]).repeat(20, 1)

    def both_ways(device: torch.device) -> torch.Tensor:
        where = [windows.to(device)], [maps.to(device)]
        (bins,) = kernels.pool(table.to(device), *where, [9], [2])
        spread = kernels.unpool([grad.to(device)], *where, len(table), [2])
        return torch.cat([bins.flatten(), spread.flatten()]).cpu()

    if not torch.allclose(both_ways(device), both_ways(torch.device("cpu")), 1e-3, 1e-3):
        raise Mismatch("the ROIAlign kernel differs from its twin")
