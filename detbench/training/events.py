"""What the training loop does after a step, and why it stops. All ranks decide alike."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from detbench.config.node import Config


class StopReason(Enum):
    """Why a run ends with a final checkpoint. A signal or a failure raises an error instead."""

    LAST_STEP = auto()
    TIME_LIMIT = auto()
    NO_GAIN = auto()  # `SOLVER.EARLY_STOP`


class StepEvents(NamedTuple):
    read_metrics: bool  # This waits for the device. Each of the other events needs it.
    log: bool
    save: bool
    evaluate: bool


@dataclass(frozen=True)
class Timetable:
    """The steps on which each event falls. A period of 0 means never."""

    metrics_period: int
    log_period: int
    checkpoint_period: int
    test_period: int
    early_test: int  # the step of one more evaluation, or 0

    def events_at(self, iteration: int, *, finished: bool, signalled: bool) -> StepEvents:
        evaluate = self.evaluates_at(iteration)
        log = finished or _falls_on(iteration, self.log_period)
        # Saving before each evaluation lets a signal interrupt that without any loss.
        save = finished or signalled or evaluate or _falls_on(iteration, self.checkpoint_period)
        read_metrics = log or save or _falls_on(iteration, self.metrics_period)
        return StepEvents(read_metrics, log, save, evaluate)

    def evaluates_at(self, iteration: int) -> bool:
        if iteration == 0:
            return False
        return iteration == self.early_test or _falls_on(iteration, self.test_period)


def build_timetable(cfg: Config, metrics_period: int) -> Timetable:
    return Timetable(
        metrics_period=metrics_period,
        log_period=cfg.SOLVER.LOG_PERIOD,
        checkpoint_period=cfg.SOLVER.CHECKPOINT_PERIOD,
        test_period=cfg.SOLVER.TEST_PERIOD,
        early_test=cfg.SOLVER.EARLY_TEST,
    )


def _falls_on(iteration: int, period: int) -> bool:
    return period > 0 and iteration % period == 0
