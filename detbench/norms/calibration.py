"""Measures what batch norms receive, over many batches and all ranks, and sets them from it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detbench import distributed
from detbench.norms.batch import moments
from detbench.norms.state import buffers_kept, in_mode


class Moments(NamedTuple):
    values: int  # per channel
    mean: Tensor  # [C] float64
    var: Tensor  # [C] float64, biased


def measure_inputs(
    layers: Mapping[str, nn.Module], run: Callable[[], object]
) -> dict[str, Moments]:
    """Watch the layers while `run` does forward passes. Those that saw no variance are left out."""
    variances = {name: layer.get_buffer("running_var") for name, layer in layers.items()}
    sums = {name: x.new_zeros(3, len(x), dtype=torch.float64) for name, x in variances.items()}

    def add(total: Tensor, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        count, mean, var = (x.double() for x in moments(inputs[0], None, sync=False))
        total += count * torch.stack([torch.ones_like(mean), mean, var + mean.square()])

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(add, sums[name])))
        run()
    joined = torch.cat(list(sums.values()), 1)
    if distributed.is_active():  # Gathered as an object, since NCCL cannot sum a CPU tensor.
        joined = torch.stack(distributed.gather(joined.cpu())).sum(0).to(joined.device)
    measured = {}
    for name, (count, total, squares) in zip(
        sums, joined.split([x.shape[1] for x in sums.values()], 1), strict=True
    ):
        if count[0] > 1:
            mean = total / count
            measured[name] = Moments(int(count[0]), mean, (squares / count - mean**2).clamp(min=0))
    return measured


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
    for name, (_, mean, var) in measured.items():
        layer: Any = layers[name]
        eps = getattr(layer, "eps", 1e-5)
        # Rounded first, so that weight and bias make up for the statistics as they are stored.
        mean, var = (x.to(layer.running_var.dtype).double() for x in (mean, var))
        scale = layer.weight / (layer.running_var.double() + eps).sqrt()
        layer.bias.add_(scale * (mean - layer.running_mean))
        layer.weight.copy_(scale * (var + eps).sqrt())
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(var)


def recompute_statistics(
    model: nn.Module, layers: Mapping[str, nn.Module], run: Callable[[], object]
) -> None:
    """Replace running averages, which lag behind the weights, by the present weights' own."""
    with buffers_kept(model):
        measured = measure_inputs(layers, run)
    for name, (count, mean, var) in measured.items():
        layers[name].get_buffer("running_mean").copy_(mean)
        layers[name].get_buffer("running_var").copy_(var * count / (count - 1))


def statistics_gaps(
    model: nn.Module, layers: Mapping[str, nn.Module], run: Callable[[], object]
) -> dict[str, float]:
    """Return how far each layer's normalised input moves between training and evaluation.

    The gap is the root mean square difference, in standard deviations of the batch.
    """
    with buffers_kept(model):
        measured = measure_inputs(layers, run)
    gaps = {}
    for name, (_, mean, var) in measured.items():
        layer: Any = layers[name]
        eps = getattr(layer, "eps", 1e-5)
        running, batch = (layer.running_var + eps).rsqrt(), (var + eps).rsqrt()
        squared = var * (running - batch) ** 2 + ((mean - layer.running_mean) * running) ** 2
        gaps[name] = squared.mean().sqrt().item()
    return gaps
