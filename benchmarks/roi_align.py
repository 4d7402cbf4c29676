"""Forward and backward time of ROIAlign on a CPU: the kernel in plain torch against torchvision."""

import timeit
from collections.abc import Callable

import torch

from detbench.ops.kernels import roi_align_at_once
from detbench.ops.roi_align import Pooling, RoIs, roi_align_by_level
from detbench.structures import Pyramid


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    strides = (4, 8, 16, 32)
    levels = [torch.randn(2, 320 // s, 544 // s, 256).permute(0, 3, 1, 2) for s in strides]
    levels = [level.requires_grad_() for level in levels]
    corner = torch.rand(256, 2) * 160
    corners = torch.cat([corner, corner + 10 + torch.rand(256, 2) * 150], 1)
    rois = RoIs(corners, torch.arange(256) // 128, torch.randint(3, (256,)))
    pooling = Pooling(tuple(1 / s for s in strides), size=7, ratio=2, aligned=False)
    for name, pool in (("plain torch", roi_align_at_once), ("torchvision", roi_align_by_level)):

        def step(pool: Callable[..., list[torch.Tensor]] = pool) -> None:
            pool(Pyramid.of(levels), [(rois, pooling)])[0].square().sum().backward()

        print(f"{name}: {1000 * min(timeit.repeat(step, number=1, repeat=10)):.0f} ms")


if __name__ == "__main__":
    main()
