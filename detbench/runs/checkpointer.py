"""Writes a run's checkpoints."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from detbench import distributed
from detbench.console import log
from detbench.errors import TrainingError, some
from detbench.files import atomic_write, write_text
from detbench.runs.checkpoint import (
    BEST,
    FINAL,
    POINTER,
    iteration_in_name,
    newest_first,
    numbered_name,
)
from detbench.weights.formats.native import portable_state
from detbench.weights.record import StoredSettings


class Checkpointable(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Return tensors and builtin types only, which `weights_only=True` can load."""


class BestScore(NamedTuple):
    score: float
    iteration: int


NO_SCORE_YET = BestScore(score=-1, iteration=0)


class Checkpointer:
    """Keeps a run's last checkpoints and its best. Call it on all ranks; only rank 0 writes."""

    def __init__(
        self,
        folder: Path,
        model: nn.Module,
        settings: StoredSettings,
        classes: list[str],
        checkpointables: Mapping[str, Checkpointable],
        *,
        max_to_keep: int,
        history: Sequence[str] = (),
        best: BestScore = NO_SCORE_YET,
    ) -> None:
        """Prepare to save.

        Args:
            checkpointables: what else a resumed run needs, by its entry in the checkpoint.
            max_to_keep: how many numbered checkpoints stay. 0 keeps all.
            history: the numbered files that this run has written before, oldest first. No file
                outside the history is ever deleted.
        """
        self.folder = folder
        self.best = best
        self._model = model
        self._settings = settings
        self._classes = classes
        self._checkpointables = checkpointables
        self._max_to_keep = max_to_keep
        self._history = list(history)

    def save(self, iteration: int, *, final: bool, prune: bool) -> None:
        """Write a numbered or the final checkpoint and, if `prune`, delete the surplus old ones.

        All ranks return once the file is written, so that none can end the job before that.
        """
        name = FINAL if final else numbered_name(iteration)
        if not final:
            self._history.append(name)
        surplus = self._history[: -self._max_to_keep] if prune and self._max_to_keep else []
        if distributed.rank() == 0:
            self._write(self.folder / name, iteration)
            self._point_to(self.folder / name)
            log.info(f"Saved {self.folder / name}")
            for old in surplus:
                # The history comes from a file, so only the last part of a path is trusted.
                (self.folder / Path(old).name).unlink(missing_ok=True)
        del self._history[: len(surplus)]
        distributed.barrier()

    def save_if_best(self, iteration: int, score: float) -> None:
        if score > self.best.score:
            if distributed.rank() == 0:
                self._write(self.folder / BEST, iteration, score=score)
            self.best = BestScore(score, iteration)
            log.info(f"Saved {self.folder / BEST}: its mean AP, {100 * score:.1f}, is the best yet")

    def set_aside_from(self, iteration: int) -> None:
        """Rename the checkpoints from this iteration on, so that no run resumes ruined weights."""
        ruined = [name for name in self._history if iteration_in_name(name) >= iteration]
        if distributed.rank() == 0 and ruined:
            for name in ruined:
                path = self.folder / name
                if path.exists():
                    path.replace(path.with_suffix(".diverged.pth"))
            (self.folder / POINTER).unlink(missing_ok=True)
            if newest := next(newest_first(self.folder), None):
                self._point_to(newest)
        distributed.barrier()

    def _point_to(self, path: Path) -> None:
        write_text(self.folder / POINTER, str(path.resolve()))

    def _write(self, path: Path, iteration: int, **extra: Any) -> None:
        content = portable_state(self._model, self._settings, self._classes)
        broken = [name for name, tensor in content["model"].items() if not tensor.isfinite().all()]
        if broken:
            raise TrainingError(
                f"Training diverged by step {iteration}: {some(broken, 3)} overflowed, and nothing "
                "was saved. Lower SOLVER.BASE_LR."
            )
        content |= {"iteration": iteration, "history": self._history, **extra}
        for entry, checkpointable in self._checkpointables.items():
            content[entry] = checkpointable.state_dict()
        # Writing straight to a full disk, torch.save would hide the cause behind its own error.
        serialised = io.BytesIO()
        torch.save(content, serialised)
        with atomic_write(path) as file:
            file.write(serialised.getbuffer())
