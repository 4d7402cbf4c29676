"""Decides from each step's metrics whether a run has diverged or died.

A run has diverged when its loss or gradient keeps overflowing or exploding. It is dead when its
numbers are finite, but its RPN finds no objects, or its classifier ignores the image.
"""

import math
from collections import deque
from collections.abc import Sequence
from enum import Enum
from statistics import fmean, median
from typing import Any, NamedTuple

from detbench.console import log
from detbench.runs.metrics import StepMetrics

# A run has diverged once this many of its last steps were faulty.
_MAX_FAULTS = 5
_FAULT_WINDOW = 20
# A loss has exploded at this multiple of its lowest level so far, or of 1 if that is more.
_EXPLOSION_FACTOR = 30

# The RPN and the classifier are judged by their averages over this many steps.
_LEARNING_WINDOW = 40
_MIN_RECALL = 0.02
_MIN_TOP_RECALL = 0.15
_GUESSING_SHARE = 0.85  # An objectness loss above this share of a guesser's is no better.
_SAME_SCORE = 0.01  # the relative difference below which a classifier ignores its input
# Live batch norm on uncalibrated weights is judged from this step on, whatever the schedule.
_MAX_GRACE_WHEN_FOLDED = 100

# Clipping is suspect if nearly all of the last steps exceeded the limit by this factor.
_CLIP_MARGIN = 10
_CLIP_WINDOW = 50
_CLIP_SHARE = 0.9


class Hazard(Enum):
    """What set-up warned of that would explain a failure. Checkpoints store the values."""

    FOLDED_STATISTICS = "folded"  # live batch norm on weights that were not recalibrated
    FROZEN_AT_RANDOM = "blank"  # a frozen component into which no weights were loaded


class Fault(NamedTuple):
    iteration: int
    description: str


class HealthMonitor:
    """Watches a run. Every rank sees the same metrics, so all reach a verdict at the same step."""

    def __init__(
        self,
        *,
        grace_steps: int,
        patience: int,
        clip_norm: float,
        hazards: dict[Hazard, str] | None = None,
    ) -> None:
        """Start watching.

        Args:
            grace_steps: learning is judged only after these, so that a slow start is not a death.
            patience: the steps from a dead run's warning to its end. 0 never ends it.
            clip_norm: the gradient norm that the solver clips to, or 0.
            hazards: the warning that was given for each.
        """
        self.clip_norm = clip_norm
        self.hazards = hazards or {}
        self.cause_of_death: str | None = None
        self._grace_steps = grace_steps
        self._patience = patience
        self._recent_faults: deque[Fault | None] = deque(maxlen=_FAULT_WINDOW)  # None: a good step
        self._recent_losses: deque[float] = deque(maxlen=_FAULT_WINDOW)
        self._lowest_median_loss = math.inf
        self._recent_means: deque[dict[str, float]] = deque(maxlen=_LEARNING_WINDOW)
        self._steps_dead = 0
        self._recent_grad_norms: deque[float] = deque(maxlen=_CLIP_WINDOW)
        self._warned_of_clipping = False

    @property
    def faults(self) -> list[Fault]:
        """Return the faulty steps among the last few, oldest first."""
        return [fault for fault in self._recent_faults if fault]

    def diverged(self, *, finished: bool) -> bool:
        """Tell whether too many steps were faulty or, at a run's end, the last two."""
        if len(self.faults) >= _MAX_FAULTS:
            return True
        last_two = list(self._recent_faults)[-2:]
        return finished and bool(last_two) and all(last_two)

    @property
    def dead(self) -> bool:
        return 0 < self._patience < self._steps_dead

    @property
    def has_stalled(self) -> bool:
        return _describe_stalled_classifier(self._recent_means) is not None

    @property
    def clipped_hard(self) -> bool:
        far_above = sum(norm > _CLIP_MARGIN * self.clip_norm for norm in self._recent_grad_norms)
        return self.clip_norm > 0 and far_above >= _CLIP_SHARE * _CLIP_WINDOW

    def add(self, iteration: int, metrics: StepMetrics) -> Fault | None:
        """Judge the next step, and return its fault if it has one."""
        if self.diverged(finished=False):
            return None  # Steps are read many at a time, and later ones must not undo a verdict.
        description = self._find_fault(metrics)
        fault = Fault(iteration, description) if description else None
        self._recent_faults.append(fault)
        if not metrics.was_skipped:
            self._watch_clipping(metrics.grad_norm)
        has_objects = metrics.counts.get("proposal_recall") or metrics.counts.get("object_score")
        if has_objects and self._grace_is_over(iteration):
            self._watch_learning(metrics.means)
        return fault

    def state_dict(self) -> dict[str, Any]:
        hazards = {hazard.value: warning for hazard, warning in self.hazards.items()}
        return {"loss_level": self._lowest_median_loss, "hazards": hazards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lowest_median_loss = state["loss_level"]
        for value, warning in state["hazards"].items():
            self.hazards[Hazard(value)] = warning

    def _grace_is_over(self, iteration: int) -> bool:
        if Hazard.FOLDED_STATISTICS in self.hazards and iteration > _MAX_GRACE_WHEN_FOLDED:
            return True
        return iteration > self._grace_steps

    def _find_fault(self, metrics: StepMetrics) -> str | None:
        """Describe what is wrong with a step. A sound loss also updates the level to compare to."""
        losses = metrics.losses
        non_finite = [f"{name} is {x}" for name, x in losses.items() if not math.isfinite(x)]
        if non_finite:
            return ", ".join(non_finite)
        total = sum(losses.values())
        worst = max(losses, key=lambda name: losses[name])
        level = self._lowest_median_loss
        if total > _EXPLOSION_FACTOR * max(level, 1):
            return f"{worst} has exploded to {losses[worst]:.3g}, from a loss of {level:.3g}"
        self._recent_losses.append(total)
        self._lowest_median_loss = min(level, median(self._recent_losses))
        # While the loss scale can still be halved, an overflow is only fp16's search for it.
        if metrics.was_skipped and metrics.loss_scale <= 1:
            return f"the gradient is not finite; the largest term is {worst}, {losses[worst]:.3g}"
        return None

    def _watch_clipping(self, grad_norm: float) -> None:
        self._recent_grad_norms.append(grad_norm)
        if self.clipped_hard and not self._warned_of_clipping:
            self._warned_of_clipping = True
            log.warning(
                "Nearly every step is clipped by a wide margin: the gradient norm is about "
                f"{median(self._recent_grad_norms):.3g}, and SOLVER.CLIP_GRAD_NORM "
                f"{self.clip_norm:g}. Either the limit is too low, or it hides a divergence; check "
                "the weights, the norms and SOLVER.BASE_LR."
            )

    def _watch_learning(self, means: dict[str, float]) -> None:
        self._recent_means.append(means)
        if len(self._recent_means) < _LEARNING_WINDOW:
            return
        averages = {name: fmean(step[name] for step in self._recent_means) for name in means}
        self.cause_of_death = _describe_rpn_failure(averages)
        if self.cause_of_death is None:
            self.cause_of_death = _describe_stalled_classifier(self._recent_means)
        if self.cause_of_death is None:
            self._steps_dead = 0
            return
        self._steps_dead += 1
        if self._steps_dead == 1:
            warning = f"This run looks dead: {self.cause_of_death}."
            if self._patience:
                warning += f" It stops in {self._patience} steps unless that changes."
            log.warning(warning)


def _describe_rpn_failure(averages: dict[str, float]) -> str | None:
    if "proposal_recall" not in averages:
        return None
    recall = averages["proposal_recall"]
    if recall < _MIN_RECALL:
        return f"the RPN's proposals have a recall of {recall:.0%}"
    if "positive_anchors" not in averages:  # Without anchors, there is no guesser to compare with.
        return None
    top_recall = averages["top_proposal_recall"]
    objectness = averages["loss_objectness"]
    # A guesser that knows only the share of positive anchors has that share's entropy as its loss.
    positives = averages["positive_anchors"]
    guessing = -sum(p * math.log(p) for p in (positives, 1 - positives) if p > 0)
    if top_recall < _MIN_TOP_RECALL and objectness > _GUESSING_SHARE * guessing:
        return (
            f"the RPN's best 100 proposals have a recall of {top_recall:.0%}, and loss_objectness "
            f"is {objectness:.2f}, where guessing gives {guessing:.2f}"
        )
    return None


def _describe_stalled_classifier(steps: Sequence[dict[str, float]]) -> str | None:
    """A classifier that is merely slow to learn has scores that vary, and is left alone."""
    if "object_score" not in steps[0]:
        return None
    for step in steps:
        if not math.isclose(step["object_score"], step["baseline_score"], rel_tol=_SAME_SCORE):
            return None
    head = "RetinaNet" if "loss_retina_cls" in steps[0] else "the box head"
    return f"{head} gives objects the same score as the background, whatever the image"
