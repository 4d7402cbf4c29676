"""Counts the arithmetic in a step, and times what a device reaches on a lone convolution."""

import time

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from detbench.ops.convolution import direct_method_only
from detbench.structures import Batch
from detbench.training.losses import LossModule
from detbench.training.solver.solver import trainable

_CHANNELS, _HEIGHT, _WIDTH = 256, 64, 96
_TIMINGS = 6


def count_flops(objective: LossModule, batch: Batch) -> int:
    """Count the convolutions and matrix products of a forward and backward pass.

    Padded RoIs are left out, and a convolution counts as the direct method would compute it.
    """
    parameters = list(trainable(objective.model).values())
    with direct_method_only(), FlopCounterMode(display=False) as counter:
        terms = objective.plain(batch)
        terms.loss(terms.counts).backward(inputs=parameters)
    objective.model.zero_grad()
    return counter.get_total_flops()


def convolution_flop_rate(device: torch.device, dtype: torch.dtype, images: int) -> float:
    """Return the best FLOP/s of torch's own 3x3 convolution, forward and backward."""
    x = torch.ones(images, _CHANNELS, _HEIGHT, _WIDTH, device=device, dtype=dtype)
    weight = torch.full((_CHANNELS, _CHANNELS, 3, 3), 1e-3, device=device, dtype=dtype)
    inputs = [t.contiguous(memory_format=torch.channels_last).requires_grad_() for t in (x, weight)]
    seconds = []
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        y = F.conv2d(inputs[0], inputs[1], padding=1)
        _, weight_grad = torch.autograd.grad(y, inputs, y.detach())
        weight_grad[0, 0, 0, 0].item()  # Waits for the device.
        seconds.append(time.perf_counter() - started)
    products = images * _HEIGHT * _WIDTH * weight.numel()
    return 3 * 2 * products / min(seconds)  # three passes, with an addition for each product
