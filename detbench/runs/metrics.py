"""Writes the training log: maskrcnn-benchmark's lines, and metrics.jsonl."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch

from detbench import distributed
from detbench.console import log
from detbench.workflows.setup import Run
from detbench.training.step import StepMetrics
from detbench.files import append_json
from detbench.runs.tensorboard import to_tensorboard
from detbench.runtime.device import peak_memory_mib
from detbench.runtime.precision import dtype_name

T = TypeVar("T")


class _Series:
    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=20)
        self.total, self.count = 0.0, 0

    def add(self, value: float) -> None:
        self.recent.append(value)
        self.total, self.count = self.total + value, self.count + 1

    def __str__(self) -> str:
        return f"{statistics.median_low(self.recent):.4f} ({self.total / self.count:.4f})"


class MetricLogger:
    def __init__(self, path: Path, *, steps: int, clip_norm: float, device: torch.device) -> None:
        self.path, self.steps, self.clip_norm, self.device = path, steps, clip_norm, device
        self._series: dict[str, _Series] = defaultdict(_Series)
        self._period: list[StepMetrics] = []
        self._busy = self._waiting = 0.0  # seconds in this period
        self._since = time.perf_counter()

    def timed(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield batches, counting the time spent waiting for them."""
        asked = self._since = time.perf_counter()
        for batch in batches:
            self._waiting += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def add(self, outcomes: list[StepMetrics]) -> None:
        self._period += outcomes
        self._busy += time.perf_counter() - self._since
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave out the time since the last step, which saving or evaluating took."""
        self._since = time.perf_counter()

    def report(self, iteration: int, lr: float) -> float:
        """Log the steps since the last report, and return their mean loss."""
        period, steps = self._period, len(self._period)
        taken = [outcome for outcome in period if math.isfinite(outcome.grad_norm)]
        for outcome in taken:
            for name, value in {"loss": sum(outcome.losses.values()), **outcome.losses}.items():
                self._series[name].add(value)
        means = {name: _mean(x.terms[name] for x in period) for name in period[0].terms}
        record = {
            "iteration": iteration,
            "loss": sum(means[name] for name in period[0].losses),
            **means,
            "lr": lr,
            "grad_norm": _mean(x.grad_norm for x in period),
            "clipped": sum(0 < self.clip_norm < x.grad_norm for x in taken) / steps,
            "skipped": 1 - len(taken) / steps,
            "time": self._busy / steps,
            "data": self._waiting / steps,
        }
        self._period, self._busy, self._waiting = [], 0.0, 0.0
        for _ in range(steps):
            self._series["time"].add(record["time"])
            self._series["data"].add(record["data"])
        log.info(self._line(record))
        if distributed.rank() == 0:
            append_json(self.path, record)
            to_tensorboard(self.path.parent, "train", record)
        return record["loss"]

    def _line(self, record: dict[str, float]) -> str:
        pace = self._series["time"].total / self._series["time"].count
        names = sorted(self._series, key=lambda name: not name.startswith("loss"))
        fields = [
            f"eta: {timedelta(seconds=int(pace * (self.steps - record['iteration'])))}",
            f"iter: {record['iteration']}",
            *(f"{name}: {self._series[name]}" for name in names),
            f"lr: {record['lr']:.6f}",
            f"max mem: {peak_memory_mib(self.device):.0f}",
            f"grad_norm: {record['grad_norm']:.2f}",
            *(f"{name}: {x:.2f}" for name, x in record.items() if name.endswith("proposal_recall")),
            *(f"{name}: {record[name]:.0%}" for name in ("clipped", "skipped") if record[name]),
        ]
        return "  ".join(fields)


def announce(run: Run) -> None:
    solver, objective = run.cfg.SOLVER, run.step.objective
    epochs = solver.MAX_ITER * solver.IMS_PER_BATCH / len(run.feed.make_batch.dataset)
    log.info(
        f"Training for {solver.MAX_ITER} steps ({epochs:.1f} epochs) of {solver.IMS_PER_BATCH} "
        f"images at a rate of {solver.BASE_LR:g}, on {distributed.world_size()} x "
        f"{objective.device.type} in {dtype_name(objective.dtype)}; writing to "
        f"{Path(run.cfg.OUTPUT_DIR).resolve()}"
    )
    late = [x for x in run.schedule.milestones if x >= solver.MAX_ITER]
    if late and not run.schedule.cosine:
        log.warning(
            f"The run ends before SOLVER.STEPS {late}, so the learning rate is not lowered there. "
            "Set earlier ones, shares of the run such as 0.67,0.89, or SOLVER.LR_DECAY cosine."
        )


def _mean(values: Iterable[float]) -> float:
    """Average the finite values. Steps that had none are reported as skipped."""
    finite = [value for value in values if math.isfinite(value)]
    return statistics.fmean(finite) if finite else math.nan
