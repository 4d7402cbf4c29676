"""What the fast way must show before it may train: sound kernels, and the plain result."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from detbench.engine.objective import Forward
from detbench.errors import some
from detbench.ops import kernels, nms
from detbench.structures import Batch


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

    table, grad = (torch.randn(x, generator=random) for x in ((600, 24), (40, 7, 7, 24)))
    windows = torch.rand(40, 4, generator=random) * 20 - 2
    maps = torch.tensor([[0, 20, 24], [480, 10, 12]]).repeat(20, 1)

    def both_ways(device: torch.device) -> torch.Tensor:
        where = list(windows.to(device).chunk(2)), list(maps.to(device).chunk(2))
        bins = torch.cat(kernels.pool(table.to(device), *where, [7, 7], [2, 2]))
        spread = kernels.unpool(list(grad.to(device).chunk(2)), *where, len(table), [2, 2])
        return torch.cat([bins.flatten(), spread.flatten()]).cpu()

    if not torch.allclose(both_ways(device), both_ways(torch.device("cpu")), 1e-3, 1e-3):
        raise Mismatch("the ROIAlign kernel differs from its twin")


class Measurement(NamedTuple):
    losses: dict[str, float]
    gradients: dict[str, dict[str, float]]  # for each loss, its norm in each parameter


def measure(
    forward: Forward, batch: Batch, parameters: dict[str, Tensor], scale: float
) -> Measurement:
    """Differentiate each loss by itself, times the loss scale. No `.grad` is touched.

    In their sum, a path that the compiler has cut would hide behind the others.
    """
    found, terms = Measurement({}, {}), forward(batch)
    for index, name in enumerate(terms.names):
        if name.startswith("loss_"):
            terms = forward(batch) if found.losses else terms
            loss = terms.totals[index] / terms.counts[index].clamp(min=1)
            inputs = list(parameters.values())
            gradients = torch.autograd.grad(loss * scale, inputs, materialize_grads=True)
            norms = torch.stack([x.float().norm() for x in gradients]) / scale
            found.losses[name] = loss.item()
            found.gradients[name] = dict(zip(parameters, norms.tolist(), strict=True))
    return found


def compare(fast: Measurement, plain: Measurement) -> None:
    """Allow for bf16, which replaces a few proposals in a hundred, but not for a lost gradient."""
    for loss, expected in plain.losses.items():
        if not math.isfinite(expected):
            raise Mismatch(f"{loss} is {expected} in the plain way, so nothing can be compared")
        if not abs(fast.losses[loss] - expected) <= 0.25 * expected + 0.02:
            raise Mismatch(
                f"{loss} is {fast.losses[loss]:.4g}, but {expected:.4g} in the plain way"
            )
        ours, theirs = fast.gradients[loss], plain.gradients[loss]
        for part, names in _by_part(theirs).items():
            norm, wanted = (math.hypot(*(side[name] for name in names)) for side in (ours, theirs))
            if math.isfinite(wanted) and not wanted / 3 <= norm <= wanted * 3:
                raise Mismatch(
                    f"{loss} has the gradient norm {norm:.4g} in {part}, but {wanted:.4g} in the "
                    "plain way"
                )
            # One replaced RoI can be all that a level of the FPN had.
            noticeable = wanted * (0.5 if part == "backbone.fpn" else 1e-4)
            if lost := [name for name in names if ours[name] == 0 and theirs[name] > noticeable]:
                raise Mismatch(
                    f"{loss} gives no gradient to {some(lost, 3)}, but does in the plain way"
                )


def _by_part(names: Iterable[str]) -> dict[str, list[str]]:
    parts = defaultdict(list)
    for name in names:
        parts[".".join(name.split(".")[:2])].append(name)
    return parts
