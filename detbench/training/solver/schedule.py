"""The learning rate, as a function of the step alone."""

import math
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Schedule:
    """A warm-up, and then either cosine decay or a drop by `gamma` at each milestone."""

    base_lr: float
    max_iter: int
    warmup_steps: int
    warmup_factor: float  # the share of the rate that the warm-up starts from
    linear_warmup: bool  # Otherwise the rate stays at that share until the warm-up ends.
    cosine: bool
    milestones: tuple[int, ...]
    gamma: float

    def __call__(self, done: int) -> float:
        """Return the rate of the update that follows `done` finished ones."""
        if self.cosine:
            lr = self.base_lr * (1 + math.cos(math.pi * done / self.max_iter)) / 2
        else:
            drops = sum(milestone <= done for milestone in self.milestones)
            lr = self.base_lr * self.gamma**drops
        if done < self.warmup_steps:
            progress = done / self.warmup_steps if self.linear_warmup else 0
            lr *= self.warmup_factor + (1 - self.warmup_factor) * progress
        return lr

    def steps_to_reach(self, lr_sum: float) -> int:
        """Return the step by which the rates add up to `lr_sum`, or else the last one."""
        sums = accumulate(self(done) for done in range(self.max_iter))
        return next((step for step, total in enumerate(sums, 1) if total >= lr_sum), self.max_iter)
