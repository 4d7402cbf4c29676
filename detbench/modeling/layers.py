"""Convolutions and linear layers, with their initialisation and the norm that follows them."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.errors import InputError, first_line
from detbench.modeling.packing import Packable
from detbench.norms.batch import BatchNorm, SyncBatchNorm
from detbench.norms.frozen import FrozenBatchNorm, scale_and_shift
from detbench.norms.registry import NormFactory
from detbench.ops.convolution import (
    ConvOptions,
    PackedConv,
    PackedLinear,
    compute_dtype,
    conv2d,
    is_eager_on_cpu,
)

Init = Callable[[Tensor], Tensor]
XAVIER: Init = partial(nn.init.kaiming_uniform_, a=1)
MSRA: Init = partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu")


class Conv2d(nn.Conv2d, Packable):
    """A convolution that chooses its algorithm, and can do the work of a batch norm behind it."""

    @property
    def options(self) -> ConvOptions:
        return ConvOptions(self.stride, self.padding, self.dilation, self.groups)

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is not None:
            return self._run_packed(x, None)
        return conv2d(x, self.weight, self.bias, self.options)

    def can_fold(self, norm: nn.Module) -> bool:
        """Tell whether the norm is a fixed scale and shift, which this layer can take over."""
        if isinstance(norm, FrozenBatchNorm):
            return True
        if self.packed is None or type(norm) not in (BatchNorm, SyncBatchNorm):
            return False
        return bool(norm.affine and norm.track_running_stats)

    def with_folded(self, norm: nn.Module, x: Tensor) -> Tensor:
        """Return `norm(self(x))`, for a norm that `can_fold` accepts and a layer without bias."""
        if self.packed is not None:
            return self._run_packed(x, norm)
        # Scaling takes a pass forward and one backward, over the kernel or over the output.
        pixels = x.numel() // self.in_channels // (self.stride[0] * self.stride[1])
        if is_eager_on_cpu(x) and pixels * self.out_channels < self.weight.numel():
            return norm(conv2d(x, self.weight, None, self.options))
        return conv2d(x, *self._folded(norm), self.options)

    def _folded(self, norm: nn.Module) -> tuple[Tensor, Tensor]:
        scale, shift = scale_and_shift(norm)
        return self.weight * scale[:, None, None, None], shift

    def _run_packed(self, x: Tensor, norm: nn.Module | None) -> Tensor:
        assert self.packed is not None
        dtype = compute_dtype(x)
        if dtype not in self.packed:
            weight, bias = (self.weight, self.bias) if norm is None else self._folded(norm)
            self.packed[dtype] = PackedConv(weight, bias, self.options, dtype)
        return self.packed[dtype](x)


class Linear(nn.Linear, Packable):
    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            return super().forward(x)
        dtype = compute_dtype(x)
        if dtype not in self.packed:
            self.packed[dtype] = PackedLinear(self.weight, self.bias, dtype)
        return self.packed[dtype](x)


def gaussian(std: float) -> Init:
    return partial(nn.init.normal_, std=std)


def initialise(layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear, init: Init) -> None:
    init(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def conv(
    c_in: int,
    c_out: int,
    kernel: int,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    bias: bool = True,
    init: Init = XAVIER,
) -> nn.Conv2d:
    """Make a convolution that keeps the size at stride 1."""
    layer = Conv2d(c_in, c_out, kernel, stride, kernel // 2 * dilation, dilation, groups, bias)
    initialise(layer, init)
    return layer


def linear(c_in: int, c_out: int, *, bias: bool = True, init: Init = XAVIER) -> nn.Linear:
    layer = Linear(c_in, c_out, bias)
    initialise(layer, init)
    return layer


def with_norm(layer: nn.Conv2d | nn.Linear, norm: NormFactory | None) -> nn.Module:
    """Put a norm, if there is one, behind a layer, in place of its bias."""
    if norm is None:
        return layer
    layer.register_parameter("bias", None)
    if isinstance(layer, nn.Linear):
        _check_takes_rows(norm(layer.out_features).eval(), layer.out_features)
    return Normed(layer, norm(layer.weight.shape[0]))


def _check_takes_rows(norm: nn.Module, channels: int) -> None:
    try:
        norm(torch.zeros(2, channels))
    except (ValueError, RuntimeError, IndexError) as error:
        raise InputError(
            f"{type(norm).__name__} cannot follow a linear layer, whose output is [N, C]: "
            f"{first_line(error)}. Give the box head a norm that takes 2-D input."
        ) from error


class Normed(nn.Sequential):
    """A layer and its norm."""

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        layer, norm = self
        return layer_then_norm(layer, norm, x, valid)


def run(block: nn.Module, x: Tensor, valid: Tensor | None) -> Tensor:
    """Run what `with_norm` returned on RoIs, of which `valid` marks the real ones."""
    return block(x, valid) if isinstance(block, Normed) else block(x)


def layer_then_norm(
    layer: nn.Module, norm: nn.Module, x: Tensor, valid: Tensor | None = None
) -> Tensor:
    if isinstance(layer, Conv2d):
        if layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels % 8:
            # With AVX2, oneDNN's backward pass of such a layer writes past its buffer (torch 2.14).
            x = F.conv2d(x[:, :, :: layer.stride[0], :: layer.stride[1]], layer.weight)
            return norm(x) if valid is None else norm(x, valid)
        if layer.can_fold(norm):
            return layer.with_folded(norm, x)
    return norm(layer(x)) if valid is None else norm(layer(x), valid)


class Tower(nn.Module):
    """3x3 convolutions for RoIs, each with a ReLU, named `prefix` and a number from 1."""

    def __init__(
        self, prefix: str, widths: tuple[int, ...], dilation: int, norm: NormFactory | None
    ) -> None:
        super().__init__()
        self.out_channels = widths[-1]
        for number, (c_in, c_out) in enumerate(pairwise(widths), 1):
            layer = conv(c_in, c_out, 3, dilation=dilation, init=MSRA)
            self.add_module(f"{prefix}{number}", with_norm(layer, norm))

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        for block in self.children():
            x = run(block, x, valid).relu()
        return x
