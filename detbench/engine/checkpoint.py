"""Writes a run's checkpoints, and finds the one to go on from."""

import io
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detbench import distributed
from detbench.config.load import checked
from detbench.config.node import Config, flatten
from detbench.console import log
from detbench.engine.solver import Solver
from detbench.errors import InputError, TrainingError, some
from detbench.files import read_text, replacing, write_text
from detbench.norms.kinds import has_statistics
from detbench.weights.checkpoints import FORMAT_VERSION
from detbench.weights.containers import DamagedFile, open_container
from detbench.weights.read import interpret
from detbench.weights.record import Weights

POINTER, FINAL, BEST = "last_checkpoint", "model_final.pth", "model_best.pth"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: Weights
    content: dict[str, Any]

    @property
    def iteration(self) -> int:
        return int(self.content.get("iteration", 0))

    @property
    def config(self) -> Config | None:
        """Return the config that it was trained with; maskrcnn-benchmark's have none."""
        if "format_version" not in self.content:
            return None
        values, derived = (
            checked(flatten(self.content["config"]), str(self.path)),
            self.content["derived"],
        )
        return Config.of(
            {k: x for k, x in values.items() if k not in derived}, {k: values[k] for k in derived}
        )

    def solver_state(self, parameter_names: list[str]) -> dict[str, Any]:
        optimizer = self.content.get("optimizer") or {"momentum": {}}
        if "param_groups" not in optimizer:
            return optimizer
        # maskrcnn-benchmark has one group for each trainable tensor, in the model's order.
        keys = [key for group in optimizer["param_groups"] for key in group["params"]]
        if len(keys) != len(parameter_names):
            raise InputError(
                f"{self.path} trained {len(keys)} tensors, but this config trains "
                f"{len(parameter_names)}. Resume with the run's own config, or give the file as "
                "MODEL.WEIGHT with another OUTPUT_DIR."
            )
        stored = [optimizer["state"].get(key, {}).get("momentum_buffer") for key in keys]
        pairs = zip(parameter_names, stored, strict=True)
        return {"momentum": {name: x for name, x in pairs if x is not None}}


def last_checkpoint(folder: Path) -> Checkpoint | None:
    """Read the checkpoint that `last_checkpoint` names or, if it is damaged, the one before."""
    numbered = sorted(
        (x for x in folder.glob("model_*.pth") if _step_of(x)), key=_step_of, reverse=True
    )
    pointer = read_text(folder / POINTER, "pointer").strip() if (folder / POINTER).is_file() else ""
    # Only the name is followed, so that a run's folder can be moved.
    named = folder / (pointer.replace("\\", "/").rpartition("/")[2] or FINAL)
    older = [path for path in numbered if not 0 < _step_of(named) <= _step_of(path)]
    candidates = [named, *older] if pointer or named.exists() else older
    for path in candidates:
        try:
            checkpoint = _read(path)
        except DamagedFile as error:
            log.warning(
                f"{path} is damaged or missing ({error.cause}); looking for the one before it."
            )
            continue
        if not pointer and checkpoint.config is None:
            raise InputError(
                f"OUTPUT_DIR holds {path}, which is no part of a run there and could be "
                "overwritten. Choose another OUTPUT_DIR."
            )
        return checkpoint
    if candidates:
        raise InputError(
            f"No checkpoint in {folder} can be read ({some(x.name for x in candidates)}). Restore "
            "one, or start anew in another OUTPUT_DIR."
        )
    return None


def _step_of(path: Path) -> int:
    match = re.fullmatch(r"model_(\d+)\.pth", path.name)
    return int(match[1]) if match else 0


def _read(path: Path) -> Checkpoint:
    if not path.is_file():
        raise DamagedFile(path, "no such file")
    content = open_container(path)
    if zipfile.is_zipfile(path):  # torch.load does not notice a flipped bit.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise DamagedFile(path, "its checksum is wrong")
    return Checkpoint(path, interpret(str(path), content), content)


class Saver:
    """Keeps a run's last checkpoints and its best. Only rank 0 writes."""

    def __init__(
        self,
        cfg: Config,
        model: nn.Module,
        solver: Solver,
        classes: list[str],
        resumed: Checkpoint | None,
    ) -> None:
        self.cfg, self.model, self.solver, self.classes = cfg, model, solver, classes
        self.folder = Path(cfg.OUTPUT_DIR)
        # The numbered files of this run. No other file is ever deleted.
        self._history: list[str] = list(resumed.content.get("history", [])) if resumed else []
        self._best = self._stored_best() if resumed else -1.0

    def save(self, iteration: int) -> Path:
        final, keep = iteration == self.cfg.SOLVER.MAX_ITER, self.cfg.SOLVER.KEEP_CHECKPOINTS
        path = self.folder / (FINAL if final else f"model_{iteration:07d}.pth")
        if not final:
            self._history.append(path.name)
        if distributed.rank() == 0:
            self._write(path, iteration)
            write_text(self.folder / POINTER, str(path.resolve()))
            log.info(f"Saved {path}")
            for name in self._history[:-keep] if keep else ():
                (self.folder / Path(name).name).unlink(missing_ok=True)
        self._history = self._history[-keep:]
        return path

    def save_if_best(self, iteration: int, score: float) -> None:
        if distributed.rank() == 0 and score > self._best:
            self._write(self.folder / BEST, iteration, score=score)
            self._best = score
            log.info(
                f"Saved {self.folder / BEST}: its mean AP, {100 * score:.1f}, is the best so far"
            )

    def _stored_best(self) -> float:
        try:
            return float(_read(self.folder / BEST).content.get("score", -1))
        except InputError:
            return -1

    def _write(self, path: Path, iteration: int, **extra: Any) -> None:
        state = self.model.state_dict()
        for name, tensor in state.items():
            state[name] = tensor.cpu().contiguous()
        if broken := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
            raise TrainingError(
                f"Training diverged by step {iteration}: {some(broken, 3)} overflowed, and nothing "
                "was saved. Lower SOLVER.BASE_LR."
            )
        content = {
            "format_version": FORMAT_VERSION,
            "model": state,
            "iteration": iteration,
            "config": self.cfg.to_dict(),
            "derived": list(self.cfg.derived),
            "classes": self.classes,
            "norm_eps": {
                name: float(getattr(x, "eps", 1e-5))
                for name, x in self.model.named_modules()
                if has_statistics(x)
            },
            "optimizer": self.solver.state_dict(),
            "history": self._history,
            **extra,
        }
        # Writing straight to a full disk, torch.save would hide the cause behind its own error.
        serialised = io.BytesIO()
        torch.save(content, serialised)
        with replacing(path) as file:
            file.write(serialised.getbuffer())
