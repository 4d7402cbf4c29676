"""AdamW, and what the health checks must know about it."""

import math

import torch

from detbench.training.solver.groups import ParamGroup

_BETA_2 = 0.999
_USUAL_LR = 1e-4  # at a batch of 16, for a body that trains too
_USUAL_LR_ON_FROZEN_BODY = 1e-3
_USUAL_BATCH_SIZE = 16
# Once the rates of its steps add up to this, a healthy model has visibly learnt something.
LR_SUM_TO_LEARN = 0.02


def make_optimizer(groups: list[ParamGroup], *, momentum: float) -> torch.optim.Optimizer:
    """Make the optimizer as `Solver` needs it: fused, and with all its state allocated."""
    adamw = torch.optim.AdamW(
        [dict(group) for group in groups], lr=0, betas=(momentum, _BETA_2), fused=True
    )
    for group in groups:
        for parameter in group["params"]:
            adamw.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    return adamw


def usual_lr(batch_size: int, *, spares_body: bool) -> float:
    """`spares_body` says that the body is frozen, or has a lower rate of its own."""
    if spares_body:
        return _USUAL_LR_ON_FROZEN_BODY
    return _USUAL_LR * math.sqrt(batch_size / _USUAL_BATCH_SIZE)
