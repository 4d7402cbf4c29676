"""Measures the input statistics of batch norms, over many batches and all ranks.

The functions here take the norms by name in `layers`, and a function `run` that does the forward
passes. In a process group, all ranks must call them together.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detbench import distributed
from detbench.norms.batch import moments
from detbench.norms.kinds import eps_of
from detbench.norms.state import buffers_kept, in_mode
from detbench.runtime.precision import widest_float


class Moments(NamedTuple):
    """The statistics of one layer's input, in the widest float that its device has."""

    num_values: int  # per channel
    mean: Tensor  # [C]
    var: Tensor  # [C], biased


def measure_inputs(
    layers: Mapping[str, nn.Module], run: Callable[[], object]
) -> dict[str, Moments]:
    """Return the statistics of each layer's input during `run`.

    A layer that saw fewer than two values per channel has no variance, and is left out.
    """
    sums = {name: _zero_sums(layer) for name, layer in layers.items()}
    with ExitStack() as hooks, torch.no_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(_accumulate, sums[name])))
        run()

    measured: dict[str, Moments] = {}
    for name, (count, total, total_of_squares) in _sum_over_ranks(sums).items():
        if count[0] > 1:
            mean = total / count
            var = (total_of_squares / count - mean**2).clamp(min=0)
            measured[name] = Moments(int(count[0]), mean, var)
    return measured


def _zero_sums(layer: nn.Module) -> Tensor:
    """Return [3, C] zeros, for each channel's count, sum of values and sum of squares."""
    running_var = layer.get_buffer("running_var")
    return running_var.new_zeros(3, len(running_var), dtype=widest_float(running_var.device))


def _accumulate(sums: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Add a batch to a layer's sums. This is its forward pre-hook."""
    count, mean, var = moments(inputs[0], valid=None, sync=False)
    mean = mean.to(sums.dtype)
    mean_square = var.to(sums.dtype) + mean.square()
    sums += count.to(sums.dtype) * torch.stack([torch.ones_like(mean), mean, mean_square])


def _sum_over_ranks(sums: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add up the ranks' sums, with one collective call for all layers."""
    joined = torch.cat(list(sums.values()), dim=1)
    if distributed.is_active():  # Gathered as an object, since NCCL cannot sum a CPU tensor.
        joined = torch.stack(distributed.gather(joined.cpu())).sum(0).to(joined.device)
    widths = [layer_sums.shape[1] for layer_sums in sums.values()]
    return dict(zip(sums, joined.split(widths, dim=1), strict=True))


@torch.no_grad()
def recalibrate(
    model: nn.Module, layers: Mapping[str, nn.Module], run: Callable[[], object]
) -> None:
    """Make frozen or folded layers valid batch norms, without changing what they compute.

    Such a layer computes y = s * x + b, whatever the statistics of x are. Given them, batch norm
    does the same with weight = s * sqrt(var + eps) and bias = b + s * mean.
    """
    with in_mode(model, training=False):
        measured = measure_inputs(layers, run)
    for name, statistics in measured.items():
        _replace_statistics(layers[name], statistics)


def _replace_statistics(layer: Any, statistics: Moments) -> None:
    """Set a layer's running statistics, and change its weight and bias to make up for that."""
    eps = eps_of(layer)
    stored_dtype = layer.running_var.dtype
    wide_dtype = widest_float(layer.running_var.device)
    # Rounded first, so that weight and bias make up for the statistics as they are stored.
    mean = statistics.mean.to(stored_dtype).to(wide_dtype)
    var = statistics.var.to(stored_dtype).to(wide_dtype)
    scale = layer.weight / (layer.running_var.to(wide_dtype) + eps).sqrt()
    layer.bias.add_(scale * (mean - layer.running_mean))
    layer.weight.copy_(scale * (var + eps).sqrt())
    layer.running_mean.copy_(mean)
    layer.running_var.copy_(var)


def recompute_statistics(
    model: nn.Module, layers: Mapping[str, nn.Module], run: Callable[[], object]
) -> None:
    """Set the running statistics to those measured under the present weights, as Precise BN does.

    The running averages that training keeps lag behind the weights.
    """
    with buffers_kept(model):
        measured = measure_inputs(layers, run)
    for name, (count, mean, var) in measured.items():
        unbiased_var = var * count / (count - 1)
        layers[name].get_buffer("running_mean").copy_(mean)
        layers[name].get_buffer("running_var").copy_(unbiased_var)


def statistics_gaps(
    model: nn.Module, layers: Mapping[str, nn.Module], run: Callable[[], object]
) -> dict[str, float]:
    """Return how far each layer's normalised input moves between training and evaluation.

    The gap is the root mean square difference, in standard deviations of the batch.
    """
    with buffers_kept(model):
        measured = measure_inputs(layers, run)
    return {name: _gap(layers[name], statistics) for name, statistics in measured.items()}


def _gap(layer: Any, batch: Moments) -> float:
    eps = eps_of(layer)
    running_inv_std = (layer.running_var + eps).rsqrt()
    batch_inv_std = (batch.var + eps).rsqrt()
    from_scale = batch.var * (running_inv_std - batch_inv_std) ** 2
    from_shift = ((batch.mean - layer.running_mean) * running_inv_std) ** 2
    return (from_scale + from_shift).mean().sqrt().item()
