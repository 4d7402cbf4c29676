"""Decides from each step's figures whether a run has diverged or died."""

import math
from collections import deque
from itertools import accumulate
from statistics import fmean, median
from typing import Any, NamedTuple

from detbench.console import log
from detbench.training.solver.schedule import Schedule
from detbench.training.step import StepMetrics

_WINDOW, _FAULTS = 20, 5  # So many faulty steps among the last so many are divergence.
_EXPLOSION = 30  # times the lowest level that the loss has had, or times 1 if that is lower
_RPN_WINDOW = 40
# An RPN is judged once its learning rates add up to this, so that a slow start is not a death.
_FAIR_CHANCE = 1.0
_FOLDED_CHANCE = 100  # steps, at most, for live batch norm on uncalibrated weights
_CLIP_WINDOW, _CLIP_MARGIN = 50, 10


class Fault(NamedTuple):
    iteration: int
    description: str


class HealthMonitor:
    """Every rank sees the same figures, so all reach each verdict at the same step."""

    def __init__(
        self, schedule: Schedule, hazards: dict[str, str], *, clip_norm: float, patience: int
    ) -> None:
        """Watch a run.

        Args:
            hazards: what set-up warned of, by kind; each would explain a failure.
            patience: the steps from a dead run's warning to its end; 0 never ends it.
        """
        self.hazards, self.clip_norm, self.patience = hazards, clip_norm, patience
        rates = enumerate(accumulate(map(schedule, range(schedule.steps))), 1)
        fair = next((step for step, total in rates if total >= _FAIR_CHANCE), schedule.steps)
        self._fair_from = max(fair, schedule.warmup_steps)
        self._recent: deque[Fault | None] = deque(maxlen=_WINDOW)
        self._losses: deque[float] = deque(maxlen=_WINDOW)
        self._level = math.inf
        self._rpn: deque[dict[str, float]] = deque(maxlen=_RPN_WINDOW)
        self._dead_for, self.cause_of_death = 0, ""
        self._norms: deque[float] = deque(maxlen=_CLIP_WINDOW)
        self._warned_of_clipping = False

    @property
    def faults(self) -> list[Fault]:
        return [fault for fault in self._recent if fault]

    def state_dict(self) -> dict[str, Any]:
        return {"loss_level": self._level, "hazards": self.hazards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._level, self.hazards = state["loss_level"], self.hazards | state["hazards"]

    def diverged(self, *, finished: bool) -> bool:
        last = list(self._recent)[-2:]
        return len(self.faults) >= _FAULTS or (finished and bool(last) and all(last))

    @property
    def dead(self) -> bool:
        return 0 < self.patience < self._dead_for

    @property
    def clipped_hard(self) -> bool:
        far_above = sum(norm > _CLIP_MARGIN * self.clip_norm for norm in self._norms)
        return self.clip_norm > 0 and far_above >= 0.9 * _CLIP_WINDOW

    def add(self, iteration: int, outcome: StepMetrics) -> Fault | None:
        if self.diverged(finished=False):  # Steps that were read along with the verdict's
            return None
        description = self._fault_in(outcome)
        self._recent.append(Fault(iteration, description) if description else None)
        if math.isfinite(outcome.grad_norm):
            self._watch_clipping(outcome.grad_norm)
        judged_after = min(
            self._fair_from, _FOLDED_CHANCE if "folded" in self.hazards else math.inf
        )
        if iteration > judged_after and outcome.counts.get("proposal_recall"):
            self._watch_rpn(outcome.terms)
        return self._recent[-1]

    def _fault_in(self, outcome: StepMetrics) -> str | None:
        losses = outcome.losses
        if broken := [f"{name} is {x}" for name, x in losses.items() if not math.isfinite(x)]:
            return ", ".join(broken)
        loss, worst = sum(losses.values()), max(losses, key=lambda name: losses[name])
        if loss > _EXPLOSION * max(self._level, 1):
            return f"{worst} has exploded to {losses[worst]:.3g}, from a loss of {self._level:.3g}"
        self._losses.append(loss)
        self._level = min(self._level, median(self._losses))
        # An overflow under a loss scale that can still be halved is fp16's search for that scale.
        if not math.isfinite(outcome.grad_norm) and outcome.loss_scale <= 1:
            return f"the gradient is not finite; the largest term is {worst}, {losses[worst]:.3g}"
        return None

    def _watch_clipping(self, norm: float) -> None:
        self._norms.append(norm)
        if self.clipped_hard and not self._warned_of_clipping:
            self._warned_of_clipping = True
            log.warning(
                f"Nearly every step is clipped by a wide margin: the gradient norm is about "
                f"{median(self._norms):.3g}, and SOLVER.CLIP_GRAD_NORM {self.clip_norm:g}. Either "
                "the limit is too low, or it hides a divergence; check the weights, the norms and "
                "SOLVER.BASE_LR."
            )

    def _watch_rpn(self, terms: dict[str, float]) -> None:
        self._rpn.append(terms)
        means = {name: fmean(step[name] for step in self._rpn) for name in terms}
        self.cause_of_death = _rpn_failure(means) if len(self._rpn) == _RPN_WINDOW else ""
        self._dead_for = self._dead_for + 1 if self.cause_of_death else 0
        if self._dead_for == 1:
            end = f" It stops in {self.patience} steps unless that changes." * (self.patience > 0)
            log.warning(f"This run looks dead: {self.cause_of_death}.{end}")


def _rpn_failure(means: dict[str, float]) -> str:
    if means["proposal_recall"] < 0.02:
        return f"the RPN's proposals have a recall of {means['proposal_recall']:.0%}"
    share = means["positive_anchors"]
    guessing = -sum(p * math.log(p) for p in (share, 1 - share) if p > 0)
    if means["top_proposal_recall"] < 0.15 and means["loss_objectness"] > 0.85 * guessing:
        return (
            f"the RPN's best 100 proposals have a recall of {means['top_proposal_recall']:.0%}, "
            f"and loss_objectness is {means['loss_objectness']:.2f}, where guessing gives "
            f"{guessing:.2f}"
        )
    return ""
