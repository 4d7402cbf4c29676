"""What the fast way must show before it may train: sound kernels, and the plain result."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from detbench.engine.objective import Forward
from detbench.ops import kernels, nms, roi_align
from detbench.structures import Batch


class Mismatch(Exception):
    """The fast way computes something else than the plain way."""


def check_kernels(device: torch.device) -> None:
    """Compare the operators on the device with their twins on the CPU."""
    random = torch.Generator().manual_seed(0)
    # Whole-numbered boxes, and a threshold that no ratio of their areas comes near.
    corner, extent = (
        torch.randint(low, 40, (2, 300, 2), generator=random).float() for low in (0, 8)
    )
    boxes, valid = (
        torch.cat([corner, corner + extent], -1),
        torch.rand(2, 300, generator=random) < 0.9,
    )
    kept = kernels.nms_mask(boxes.to(device), valid.to(device), 0.5001)
    if not torch.equal(kept.cpu(), nms.nms_mask(boxes, valid, 0.5001)):
        raise Mismatch("the NMS kernel keeps other boxes than torchvision")

    table, grad = (
        torch.randn(600, 24, generator=random),
        torch.randn(40, 7, 7, 24, generator=random),
    )
    windows = torch.rand(40, 4, generator=random) * 20 - 2
    maps = torch.tensor([[0, 20, 24], [480, 10, 12]]).repeat(20, 1)
    for kernel, twin, values, size in (
        (kernels.pool, roi_align.pool, table, 7),
        (kernels.unpool, roi_align.unpool, grad, len(table)),
    ):
        result = kernel(values.to(device), windows.to(device), maps.to(device), size, 2)
        if not torch.allclose(result.cpu(), twin(values, windows, maps, size, 2), 1e-3, 1e-3):
            raise Mismatch(f"the ROIAlign kernel differs from its twin, {twin.__name__}")


def measure(forward: Forward, batch: Batch, parameters: dict[str, Tensor]) -> dict[str, float]:
    """Return each loss and each part's gradient norm. No `.grad` is touched."""
    terms = forward(batch)
    means = (terms.totals / terms.counts.clamp(min=1)).tolist()
    gradients = torch.autograd.grad(
        terms.loss(terms.counts), list(parameters.values()), allow_unused=True
    )
    squares: dict[str, float] = defaultdict(float)
    for name, gradient in zip(parameters, gradients, strict=True):
        part = ".".join(name.split(".")[:2])
        squares[part] += 0 if gradient is None else gradient.double().square().sum().item()
    losses = {
        name: x for name, x in zip(terms.names, means, strict=True) if name.startswith("loss_")
    }
    return losses | {f"the gradient norm of {part}": math.sqrt(x) for part, x in squares.items()}


def compare(fast: dict[str, float], plain: dict[str, float]) -> None:
    """Allow for bf16, which replaces a few proposals in a hundred, but not for a lost gradient."""
    for name, expected in plain.items():
        if name.startswith("loss_"):
            agrees = abs(fast[name] - expected) <= 0.25 * expected + 0.02
        else:
            agrees = expected / 2 <= fast[name] <= expected * 2
        if math.isfinite(expected) and not agrees:
            raise Mismatch(f"{name} is {fast[name]:.4g}, but {expected:.4g} in the plain way")
