"""The learning rate, as a function of the step alone."""

import math
from dataclasses import dataclass

from yacs.config import CfgNode


@dataclass(frozen=True)
class Schedule:
    base: float
    steps: int
    warmup_steps: int
    warmup_factor: float
    linear_warmup: bool
    cosine: bool
    milestones: tuple[int, ...]
    gamma: float

    def __call__(self, done: int) -> float:
        """Return the rate of the update that follows `done` finished ones."""
        if self.cosine:
            rate = self.base * (1 + math.cos(math.pi * done / self.steps)) / 2
        else:
            rate = self.base * self.gamma ** sum(step <= done for step in self.milestones)
        if done < self.warmup_steps:
            progress = done / self.warmup_steps if self.linear_warmup else 0
            rate *= self.warmup_factor + (1 - self.warmup_factor) * progress
        return rate


def build_schedule(cfg: CfgNode) -> Schedule:
    solver = cfg.SOLVER
    return Schedule(
        base=solver.BASE_LR,
        steps=solver.MAX_ITER,
        warmup_steps=solver.WARMUP_ITERS,
        warmup_factor=solver.WARMUP_FACTOR,
        linear_warmup=solver.WARMUP_METHOD == "linear",
        cosine=solver.LR_DECAY == "cosine",
        milestones=tuple(round(x * solver.MAX_ITER) if x < 1 else x for x in solver.STEPS),
        gamma=solver.GAMMA,
    )
