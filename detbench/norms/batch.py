"""Live batch norm, on one process or over all of them.

torch's own layers take no mask for padded rows, fail on a single value per channel, and cannot
synchronise on a CPU.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import _functional_collectives as collectives
from torch.nn.modules.batchnorm import _BatchNorm

from detbench import distributed
from detbench.errors import InputError
from detbench.norms.layout import check_channels, per_channel, pooled_axes

DATA_PARALLEL = (
    "SyncBN cannot synchronise under nn.DataParallel, whose replicas are threads of one process. "
    "Use DistributedDataParallel (DDP), with one process per device."
)


class BatchNorm(_BatchNorm):
    """Batch norm over this process's rows, for input of 2 to 5 dimensions."""

    def synchronises(self) -> bool:
        return False

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        """Normalise [N, C, ...]. Rows that `valid`, [N] bool, marks false enter no statistic."""
        check_channels(x, self.num_features)
        if not self.training and self.track_running_stats:
            mean, var = self.running_mean, self.running_var
            return F.batch_norm(x, mean, var, self.weight, self.bias, eps=self.eps)
        sync = self.training and self.synchronises()
        if not sync and valid is None and x.numel() > self.num_features:
            return super().forward(x)
        with torch.no_grad():
            count, mean, var = moments(x, valid, sync=sync)
            if self.track_running_stats:
                self._track(count, mean, var)
        scale = (var + self.eps).rsqrt()
        return _Normalize.apply(x, self.weight, self.bias, mean, scale, count, valid, sync)

    def _track(self, count: Tensor, mean: Tensor, var: Tensor) -> None:
        running_mean, running_var = self.running_mean, self.running_var
        assert running_mean is not None and running_var is not None
        assert self.num_batches_tracked is not None
        usable = count > 1  # One value has no variance to learn from.
        self.num_batches_tracked.add_(usable.long())
        rate = 1 / self.num_batches_tracked.clamp(min=1) if self.momentum is None else self.momentum
        unbiased = var * count / (count - 1).clamp(min=1)
        running_mean.add_((mean - running_mean) * rate * usable)
        running_var.add_((unbiased - running_var) * rate * usable)

    def _check_input_dim(self, x: Tensor) -> None:
        """Accept any number of dimensions."""


class SyncBatchNorm(BatchNorm):
    """Batch norm over the rows of all processes, with one collective call in each direction.

    Every rank must call it equally often; a rank may pass no rows. Alone, it is batch norm.
    """

    def synchronises(self) -> bool:
        if getattr(self, "_is_replica", False):
            raise InputError(DATA_PARALLEL)
        return distributed.is_active() and dist.get_world_size() > 1


def moments(x: Tensor, valid: Tensor | None, *, sync: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, and each channel's mean and biased variance, in fp32 or better."""
    x, axes = _widened(x), pooled_axes(x)
    rows = x.new_full((), len(x)) if valid is None else valid.sum().to(x.dtype)
    count = rows * x.shape[2:].numel()
    mean = _masked(x, valid).sum(axes) / count.clamp(min=1)
    spread = _masked(x - per_channel(mean, x), valid).square().sum(axes)
    if not sync:
        return count, mean, spread / count.clamp(min=1)
    # Each rank's moments are centred on its own mean. Moving them to the origin makes them
    # additive, and float64 keeps the digits that subtracting the joint mean then needs.
    own, centre = count.double().view(1), mean.double()
    message = _sum_over_ranks(torch.cat([own, own * centre, spread + own * centre.square()]))
    mean, square = (message[1:] / message[0].clamp(min=1)).chunk(2)
    return message[0].to(x.dtype), mean.to(x.dtype), (square - mean**2).clamp(min=0).to(x.dtype)


class _Normalize(torch.autograd.Function):
    """Applies given batch statistics, and differentiates as if it had computed them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        scale: Tensor,
        count: Tensor,
        valid: Tensor | None,
        sync: bool,
    ) -> Tensor:
        gain = scale if weight is None else scale * weight
        ctx.save_for_backward(x, gain, mean, scale, count, valid)
        ctx.sync = sync
        y = (x - per_channel(mean, x)) * per_channel(gain, x)
        y = _masked(y if bias is None else y + per_channel(bias, x), valid)
        # Compiled by torch 2.11, an output that aliases an intermediate gets no gradient,
        # and a `.to()` that has nothing to do makes such an alias.
        return y if y.dtype == x.dtype else y.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, mean, scale, count, valid = ctx.saved_tensors
        grad, axes = _masked(_widened(grad), valid), pooled_axes(x)
        normal = _masked((x - per_channel(mean, x)) * per_channel(scale, x), valid)
        for_weight, for_bias = (grad * normal).sum(axes), grad.sum(axes)
        sums = torch.cat([for_weight, for_bias])
        slope, shift = ((_sum_over_ranks(sums) if ctx.sync else sums) / count.clamp(min=1)).chunk(2)
        centred = grad - per_channel(shift, x) - normal * per_channel(slope, x)
        for_x = _masked(centred * per_channel(gain, x), valid).to(x.dtype)
        _, has_weight, has_bias = ctx.needs_input_grad[:3]
        affine = for_weight if has_weight else None, for_bias if has_bias else None
        return for_x, *affine, None, None, None, None, None


def _sum_over_ranks(message: Tensor) -> Tensor:
    assert dist.group.WORLD is not None
    # The functional collective is the one that Inductor keeps on a rank with no rows.
    return collectives.wait_tensor(collectives.all_reduce(message, "sum", dist.group.WORLD))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _masked(x: Tensor, valid: Tensor | None) -> Tensor:
    return x if valid is None else x.masked_fill(~valid.view(-1, *[1] * (x.dim() - 1)), 0)
