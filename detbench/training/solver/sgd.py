"""SGD with momentum, and what the health checks must know about it."""

from itertools import accumulate

import torch

from detbench.training.solver.groups import ParamGroup
from detbench.training.solver.schedule import Schedule

_USUAL_LR_PER_IMAGE = 0.02 / 16
# Once the rates of its steps add up to this, a healthy model has visibly learnt something.
_LR_SUM_TO_LEARN = 1.0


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


def grace_steps(schedule: Schedule) -> int:
    """Return how many steps a run may take before a lack of progress counts against it."""
    lr_sums = accumulate(schedule(done) for done in range(schedule.max_iter))
    for step, lr_sum in enumerate(lr_sums, 1):
        if lr_sum >= _LR_SUM_TO_LEARN:
            return max(step, schedule.warmup_steps)
    return max(schedule.max_iter, schedule.warmup_steps)
