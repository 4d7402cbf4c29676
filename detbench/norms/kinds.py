"""Tells what a norm does from its state, so that users' own are treated like the built-in ones."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from detbench.norms.apex import ApexAdapter
from detbench.norms.batch import SyncBatchNorm


def has_statistics(module: nn.Module) -> bool:
    return isinstance(getattr(module, "running_var", None), Tensor)


def is_live(module: nn.Module) -> bool:
    """Tell whether a module, in its present mode, normalises by the statistics of the batch."""
    trains = any(parameter.requires_grad for parameter in module.parameters())
    return module.training and has_statistics(module) and (trains or isinstance(module, _BatchNorm))


def live_norms(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if is_live(module)}


def is_synchronised(module: nn.Module) -> bool:
    return isinstance(module, SyncBatchNorm | ApexAdapter | nn.SyncBatchNorm)


def is_folded(state: Mapping[str, Tensor]) -> bool:
    """Tell whether a batch norm's weight and bias were trained, but its statistics are blank."""
    if (
        not {"weight", "bias", "running_mean", "running_var"} <= state.keys()
        or state["bias"].is_meta
    ):
        return False
    unit_variance = bool(((state["running_var"] - 1).abs() < 2e-3).all())
    blank = not state["running_mean"].any() and unit_variance
    weight = state["weight"]
    untrained = not state["bias"].any() and torch.equal(weight, weight.bool().to(weight))
    return blank and not untrained
