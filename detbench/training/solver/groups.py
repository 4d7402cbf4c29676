"""Sorts a model's trainable parameters into the optimizer's groups."""

from typing import TypedDict

from torch import nn


class ParamGroup(TypedDict):
    params: list[nn.Parameter]
    weight_decay: float
    lr_factor: float  # multiplies the schedule's rate


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def parameter_groups(
    model: nn.Module, *, weight_decay: float, bias_decay: float, bias_lr_factor: float
) -> list[ParamGroup]:
    """Give biases a decay and a rate of their own. As in maskrcnn-benchmark, the name decides."""
    weights = ParamGroup(params=[], weight_decay=weight_decay, lr_factor=1)
    biases = ParamGroup(params=[], weight_decay=bias_decay, lr_factor=bias_lr_factor)
    for name, parameter in trainable_parameters(model).items():
        group = biases if "bias" in name else weights
        group["params"].append(parameter)
    return [weights, biases]
