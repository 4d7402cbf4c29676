"""Counts the arithmetic in a pass, and times what a device reaches on a lone convolution."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from detbench.ops.convolution import direct_method_only
from detbench.runtime.device import laid_out

_CHANNELS = 256
_HEIGHT = 64
_WIDTH = 96
_TIMINGS = 6
_PASSES = 3  # forward, and backward for the input and for the weight
_FLOPS_PER_PRODUCT = 2  # a multiplication and an addition


def count_flops(work: Callable[[], object]) -> int:
    """Count the FLOPs of the convolutions and matrix products that `work` runs.

    A convolution counts as the direct method would compute it.
    """
    with direct_method_only(), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def convolution_flop_rate(device: torch.device, dtype: torch.dtype, images: int) -> float:
    """Return the best FLOP/s of torch's own 3x3 convolution, forward and backward."""
    x = torch.ones(images, _CHANNELS, _HEIGHT, _WIDTH, device=device, dtype=dtype)
    x = laid_out(x).requires_grad_()
    weight = torch.full((_CHANNELS, _CHANNELS, 3, 3), 1e-3, device=device, dtype=dtype)
    weight = laid_out(weight).requires_grad_()
    seconds = []
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        y = F.conv2d(x, weight, padding=1)
        _, weight_grad = torch.autograd.grad(y, [x, weight], y.detach())
        weight_grad[0, 0, 0, 0].item()  # Waits for the device.
        seconds.append(time.perf_counter() - started)
    products = images * _HEIGHT * _WIDTH * weight.numel()
    return _PASSES * _FLOPS_PER_PRODUCT * products / min(seconds)
