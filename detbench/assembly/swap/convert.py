"""Computes the tensors with which a layer and its new norm do what the old ones did.

Every swap goes through one description of the old norm: as a batch norm in eval mode. That is exact
for a batch norm and for no norm. For GroupNorm, it gives each channel the same mean and variance.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detbench.assembly.swap.plan import Kind, Swap, affine_part, set_bias, tensors_under
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.calibration import Moments
from detbench.norms.frozen import FrozenBatchNorm, scale_and_shift
from detbench.norms.kinds import DEFAULT_EPS, eps_of
from detbench.weights.record import Weights

# A channel that hardly varies on the measured images is not amplified beyond this. On other images
# it would drown the rest of its group.
_MAX_AMPLIFICATION = 10


class ChannelMap(NamedTuple):
    """For each channel, y = slope * (x - mean) + level. x is the layer's output. In float64."""

    mean: Tensor  # of x
    var: Tensor  # of x
    slope: Tensor
    level: Tensor  # the mean of y


def describe(swap: Swap, inputs: Moments | None, outputs: Moments | None) -> ChannelMap:
    """Describe the old norm, by the moments of its input and its output if they were measured."""
    norm = swap.old_norm
    if inputs is not None:
        mean = inputs.mean.cpu().double()
        var = inputs.var.cpu().double()
    elif isinstance(norm, FrozenBatchNorm):
        mean = norm.running_mean.double()
        var = norm.running_var.double()
    else:
        mean = swap.bias.double()
        var = torch.ones_like(mean)

    if norm is None:
        return ChannelMap(mean, var, slope=torch.ones_like(mean), level=mean)
    if isinstance(norm, FrozenBatchNorm):
        scale, shift = scale_and_shift(norm)
        return ChannelMap(mean, var, slope=scale.double(), level=shift + scale * mean)
    if outputs is None:
        return ChannelMap(mean, var, slope=norm.weight.double(), level=norm.bias.double())
    slope = norm.weight.sign() * (outputs.var.cpu() / (var + DEFAULT_EPS)).sqrt()
    return ChannelMap(mean, var, slope, level=outputs.mean.cpu().double())


def converted_tensors(model: GeneralizedRCNN, swap: Swap, old: ChannelMap) -> dict[str, Tensor]:
    """Return the tensors of a site's layer and new norm, under the model's names."""
    layer_name, norm_name = swap.site.names
    if norm_name is None:
        return _named(model, layer_name, _folded(swap, old))
    path = affine_part(model.get_submodule(norm_name), len(swap.kernel))
    affine_name = f"{norm_name}.{path}" if path else norm_name
    if swap.new_kind is Kind.BATCH:
        layer = {"weight": swap.kernel}
        norm = _as_batch_norm(swap, old, eps_of(model.get_submodule(affine_name)))
    else:
        layer, norm = _standardised(swap, old)
    return _named(model, layer_name, layer) | _named(model, affine_name, norm)


def swapped_weights(model: GeneralizedRCNN, weights: Weights, swaps: list[Swap]) -> Weights:
    """Return weights that fit the model, as far as they can be converted without data.

    A layer before a new per-sample norm gets a bias here.
    """
    tensors = dict(weights.tensors)
    norm_eps = dict(weights.norm_eps)
    for swap in swaps:
        for module in filter(None, swap.old_names):
            for name in tensors_under(weights, module):
                del tensors[name]
            norm_eps.pop(module, None)
    for swap in swaps:
        layer_name, norm_name = swap.site.names
        if norm_name is not None:
            set_bias(model.get_submodule(layer_name), present=swap.new_kind is Kind.PER_SAMPLE)
            initial = model.get_submodule(norm_name).state_dict(prefix=f"{norm_name}.")
            tensors |= {name: tensor.cpu().clone() for name, tensor in initial.items()}
        tensors |= converted_tensors(model, swap, describe(swap, None, None))
    return replace(weights, tensors=tensors, norm_eps=norm_eps)


def _folded(swap: Swap, old: ChannelMap) -> dict[str, Tensor]:
    return {
        "weight": _scale_rows(swap.kernel, old.slope),
        "bias": old.slope * (swap.bias - old.mean) + old.level,
    }


def _as_batch_norm(swap: Swap, old: ChannelMap, eps: float) -> dict[str, Tensor]:
    """The layer loses its bias, so the mean does too."""
    return {
        "running_mean": old.mean - swap.bias,
        "running_var": old.var,
        "weight": old.slope * (old.var + eps).sqrt(),
        "bias": old.level,
    }


def _standardised(swap: Swap, old: ChannelMap) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return a layer whose channels all have mean 0 and one variance, and the norm's affine terms.

    Normalising a group of such channels changes little. Their variance is the layer's typical one,
    not 1: the norm undoes any common scale, but the kernel's size decides how fast it learns.
    """
    std = (old.var.clamp(min=0) + DEFAULT_EPS).sqrt()
    typical_std = std.median()
    std = std.clamp(min=typical_std / _MAX_AMPLIFICATION)
    factor = typical_std / std
    layer = {"weight": _scale_rows(swap.kernel, factor), "bias": (swap.bias - old.mean) * factor}
    return layer, {"weight": old.slope * std, "bias": old.level}


def _scale_rows(kernel: Tensor, factors: Tensor) -> Tensor:
    other_axes = [1] * (kernel.dim() - 1)
    return kernel * factors.view(-1, *other_axes)


def _named(model: GeneralizedRCNN, path: str, fields: dict[str, Tensor]) -> dict[str, Tensor]:
    module: Any = model.get_submodule(path)
    return {
        f"{path}.{field}": tensor.float().reshape(getattr(module, field).shape)
        for field, tensor in fields.items()
    }
