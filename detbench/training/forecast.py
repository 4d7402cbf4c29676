"""Estimates how long a run will still take, from its steps so far."""

import time

from detbench import distributed
from detbench.training.run import TrainingRun

_WARM_UP_STEPS = 2  # They start the workers and load kernels, and are not timed.
_TIMED_STEPS = 8  # before the first estimate


class Forecast:
    """Times the steps and a frozen body apart, since that body runs mostly in the first epoch."""

    def __init__(self, run: TrainingRun) -> None:
        self._run = run
        self._timed_from = run.start_iteration + _WARM_UP_STEPS
        self.first_iteration = self._timed_from + _TIMED_STEPS  # that has an estimate
        self._started = 0.0
        self._new_share = 0.0  # of the views, which were not in the store when the run began

    def seconds_left(self, iteration: int) -> float | None:
        """Call after each step. Return None until enough of them have been timed."""
        body = self._run.frozen_body
        now = time.perf_counter() - (body.seconds_run if body else 0)
        if iteration == self._timed_from:
            self._started = now
        if iteration < self.first_iteration:
            return None
        if body and iteration == self.first_iteration:
            self._new_share = body.views_run / body.views_asked

        solver = self._run.cfg.SOLVER
        steps_left = solver.MAX_ITER - iteration
        evaluations = 1 + (steps_left // solver.TEST_PERIOD if solver.TEST_PERIOD else 0)
        # Scoring an image takes about as long as training on it.
        scoring_steps = evaluations * self._test_images / solver.IMS_PER_BATCH
        step_seconds = (now - self._started) / (iteration - self._timed_from)
        return step_seconds * (steps_left + scoring_steps) + self._body_seconds(steps_left)

    @property
    def _test_images(self) -> int:
        return sum(map(len, self._run.test_sets))

    def _body_seconds(self, steps_left: int) -> float:
        """Return what this rank will still spend in a body that runs outside the step."""
        body = self._run.frozen_body
        if body is None or body.views_run == 0:
            return 0
        ranks = distributed.world_size()
        views: float = steps_left * self._run.cfg.SOLVER.IMS_PER_BATCH / ranks
        if body.can_store(self._run.loader.distinct_views):
            unseen = self._new_share * self._run.loader.distinct_views / ranks - body.views_run
            views = min(views, max(unseen, 0))
        views += self._new_share * self._test_images / ranks
        return views * body.seconds_run / body.views_run


def in_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return "a minute or less" if minutes == 0 else "about a minute"
    return f"about {minutes} minutes" if minutes < 120 else f"about {minutes / 60:.0f} hours"
