"""Tells what a norm does from its state, so that users' own are treated like the built-in ones."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from detbench.norms.apex import ApexAdapter
from detbench.norms.batch import SyncBatchNorm

# The tensors that say what a batch norm computes in eval mode.
BATCH_NORM_FIELDS = ("weight", "bias", "running_mean", "running_var")
DEFAULT_EPS = 1e-5  # torch's

# A variance this near to 1 was never measured. It may be 1 - eps, for an eps of up to 1e-3.
_UNIT_VARIANCE_TOLERANCE = 2e-3


def eps_of(norm: nn.Module) -> float:
    """Return a norm's epsilon, or torch's default if it has no `eps` attribute."""
    return getattr(norm, "eps", DEFAULT_EPS)


def has_statistics(module: nn.Module) -> bool:
    """Tell whether a module keeps running statistics, which makes it a batch norm."""
    return isinstance(getattr(module, "running_var", None), Tensor)


def is_live(module: nn.Module) -> bool:
    """Tell whether a module, in its present mode, normalises by the statistics of the batch.

    A class that does not derive from torch's batch norm counts as frozen if nothing in it trains.
    """
    if not (module.training and has_statistics(module)):
        return False
    trains = any(parameter.requires_grad for parameter in module.parameters())
    return trains or isinstance(module, _BatchNorm)


def live_norms(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's live batch norms by name."""
    return {name: module for name, module in model.named_modules() if is_live(module)}


def is_synchronised(module: nn.Module) -> bool:
    """Tell whether a module is a norm that takes its batch statistics over all ranks."""
    return isinstance(module, SyncBatchNorm | ApexAdapter | nn.SyncBatchNorm)


def is_folded(state: Mapping[str, Tensor]) -> bool:
    """Tell whether a batch norm's weight and bias were trained, but its statistics are blank.

    Its real statistics have then been folded into the weight and the bias.
    """
    if any(field not in state for field in BATCH_NORM_FIELDS) or state["bias"].is_meta:
        return False
    unit_variance = bool(((state["running_var"] - 1).abs() < _UNIT_VARIANCE_TOLERANCE).all())
    blank_statistics = unit_variance and not state["running_mean"].any()
    # A new layer's weight is 1, or 0 where a residual branch is initialised to do nothing.
    weight = state["weight"]
    initial_weight = torch.equal(weight, weight.bool().to(weight))
    untrained = initial_weight and not state["bias"].any()
    return blank_statistics and not untrained
