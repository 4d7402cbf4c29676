"""Writes a run's checkpoints."""

import io
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from detbench import distributed
from detbench.config.node import Config
from detbench.assembly.stored import settings_to_store
from detbench.console import log
from detbench.runs.checkpoint import (
    BEST,
    FINAL,
    POINTER,
    Checkpoint,
    candidates,
    read_checkpoint,
    step_in_name,
)
from detbench.training.health.monitor import HealthMonitor
from detbench.training.solver.solver import Solver
from detbench.errors import InputError, TrainingError, some
from detbench.files import atomic_write, write_text
from detbench.weights.formats.native import portable_state


class Best(NamedTuple):
    score: float
    iteration: int


class Checkpointer:
    """Keeps a run's last checkpoints and its best. Only rank 0 writes."""

    def __init__(
        self,
        cfg: Config,
        model: nn.Module,
        solver: Solver,
        health: HealthMonitor,
        classes: list[str],
        resumed: Checkpoint | None,
    ) -> None:
        self.cfg, self.model, self.solver, self.health = cfg, model, solver, health
        self.folder, self.classes = Path(cfg.OUTPUT_DIR), classes
        # The numbered files of this run. No other file is ever deleted.
        self._history: list[str] = list(resumed.content.get("history", [])) if resumed else []
        self.best = self._stored_best() if resumed else Best(-1, 0)

    def save(self, iteration: int, *, final: bool) -> None:
        """All ranks return once the file is written, so that none can end the job before that."""
        keep = self.cfg.SOLVER.KEEP_CHECKPOINTS
        path = self.folder / (FINAL if final else f"model_{iteration:07d}.pth")
        self._history += [] if final else [path.name]
        # After a fault, the older checkpoints may turn out to be the only good ones.
        surplus = self._history[:-keep] if keep and not self.health.faults else []
        if distributed.rank() == 0:
            self._write(path, iteration)
            write_text(self.folder / POINTER, str(path.resolve()))
            log.info(f"Saved {path}")
            for name in surplus:
                (self.folder / Path(name).name).unlink(missing_ok=True)
        del self._history[: len(surplus)]
        distributed.barrier()

    def save_if_best(self, iteration: int, score: float) -> None:
        if score > self.best.score:
            if distributed.rank() == 0:
                self._write(self.folder / BEST, iteration, score=score)
            self.best = Best(score, iteration)
            log.info(f"Saved {self.folder / BEST}: its mean AP, {100 * score:.1f}, is the best yet")

    def set_aside_from(self, iteration: int) -> None:
        """Keep a later run from resuming weights that were, or may have been, ruined."""
        ruined = [self.folder / name for name in self._history if step_in_name(name) >= iteration]
        if distributed.rank() == 0 and ruined:
            for path in (path for path in ruined if path.exists()):
                path.replace(path.with_suffix(".diverged.pth"))
            (self.folder / POINTER).unlink(missing_ok=True)
            for path in islice(candidates(self.folder, ""), 1):
                write_text(self.folder / POINTER, str(path.resolve()))
        distributed.barrier()

    def _stored_best(self) -> Best:
        """Scores on other data cannot be compared."""
        found, ours = Best(-1, 0), self.cfg.DATASETS
        with suppress(InputError):
            if distributed.rank() == 0 and (best := read_checkpoint(self.folder / BEST)).config:
                theirs = best.config.DATASETS
                if (theirs.TEST or theirs) == (ours.TEST or ours):
                    found = Best(float(best.content.get("score", -1)), best.iteration)
        return distributed.gather(found)[0]

    def _write(self, path: Path, iteration: int, **extra: Any) -> None:
        content = portable_state(self.model, settings_to_store(self.cfg), self.classes)
        state = content["model"]
        if broken := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
            raise TrainingError(
                f"Training diverged by step {iteration}: {some(broken, 3)} overflowed, and nothing "
                "was saved. Lower SOLVER.BASE_LR."
            )
        content |= {"iteration": iteration, "history": self._history, **extra}
        content |= {"optimizer": self.solver.state_dict(), "health": self.health.state_dict()}
        # Writing straight to a full disk, torch.save would hide the cause behind its own error.
        serialised = io.BytesIO()
        torch.save(content, serialised)
        with atomic_write(path) as file:
            file.write(serialised.getbuffer())
