"""SGD with momentum, and what the health checks must know about it."""

import torch

from detbench.training.solver.groups import ParamGroup

_USUAL_LR_PER_IMAGE = 0.02 / 16
# Once the rates of its steps add up to this, a healthy model has visibly learnt something.
LR_SUM_TO_LEARN = 1.0


def make_optimizer(groups: list[ParamGroup], *, momentum: float) -> torch.optim.Optimizer:
    """Make the optimizer as `Solver` needs it: fused, and with all its state allocated."""
    sgd = torch.optim.SGD([dict(group) for group in groups], lr=0, momentum=momentum, fused=True)
    # Left to itself, fused SGD keeps uninitialised momentum if its first step is skipped.
    for group in groups:
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def usual_lr(batch_size: int) -> float:
    return _USUAL_LR_PER_IMAGE * batch_size
