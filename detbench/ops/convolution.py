"""Convolutions in the forms that cuDNN runs fastest. Only the compiled step uses them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LAST = torch.channels_last


@torch.library.custom_op("detbench::conv_relu", mutates_args=())
def conv_relu(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, stride: int, padding: int
) -> Tensor:
    """A convolution, its bias, a shortcut and a ReLU, in one pass over the result."""
    geometry = [stride] * 2, [padding] * 2, [1, 1], 1
    if not x.is_cuda:
        y = F.conv2d(x, weight, bias, *geometry)
        y = (y if shortcut is None else y + shortcut).relu()
    elif shortcut is None:
        y = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    else:
        y = torch.cudnn_convolution_add_relu(x, weight, shortcut, 1, bias, *geometry)
    return y.contiguous(memory_format=_LAST)


@conv_relu.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Any, stride: int, padding: int) -> Tensor:
    return F.conv2d(x, weight, None, stride, padding).contiguous(memory_format=_LAST)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, _, ctx.stride, ctx.padding = inputs
    ctx.save_for_backward(x, weight, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, output), needs = ctx.saved_tensors, [*ctx.needs_input_grad, False]
    grad = torch.where(output <= 0, 0, grad)
    geometry = [ctx.stride] * 2, [ctx.padding] * 2, [1, 1], False, [0, 0], 1
    own = torch.ops.aten.convolution_backward(grad, x, weight, [len(weight)], *geometry, needs[:3])
    return *own, grad if needs[3] else None, None, None


conv_relu.register_autograd(_backward, setup_context=_remember)


def stem_conv(x: Tensor, weight: Tensor) -> Tensor:
    """A 7x7 convolution at stride 2, as a 4x4 one on blocks of 2x2 pixels.

    Three channels are too few for tensor cores. A block has twelve, and is padded to sixteen.
    """
    x = F.pad(x, (4, 2 + x.shape[3] % 2, 4, 2 + x.shape[2] % 2))
    return F.conv2d(_in_blocks(x), _in_blocks(F.pad(weight, (1, 0, 1, 0))))


def _in_blocks(x: Tensor) -> Tensor:
    blocks = x.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)
    return F.pad(blocks, (0, 1)).flatten(3).permute(0, 3, 1, 2)
