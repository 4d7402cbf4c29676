"""Saves a run, and finds where it left off."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detbench.config.node import Config
from detbench.errors import InputError
from detbench.files import read_text, replacing, write_text
from detbench.weights.checkpoints import FORMAT_VERSION
from detbench.weights.containers import open_container
from detbench.weights.read import interpret
from detbench.weights.record import Weights

POINTER, FINAL = "last_checkpoint", "model_final.pth"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: Weights
    iteration: int
    config: dict[str, Any] | None  # None in maskrcnn-benchmark's
    optimizer: dict[str, Any]

    def solver_state(self, parameter_names: list[str]) -> dict[str, Any]:
        if "param_groups" not in self.optimizer:
            return self.optimizer
        # maskrcnn-benchmark has one group for each trainable tensor, in the model's order.
        keys = [key for group in self.optimizer["param_groups"] for key in group["params"]]
        if len(keys) != len(parameter_names):
            raise InputError(
                f"{self.path} trained {len(keys)} tensors, but this config trains "
                f"{len(parameter_names)}. Resume with the run's own config, or give the file as "
                "MODEL.WEIGHT with another OUTPUT_DIR."
            )
        stored = [self.optimizer["state"].get(key, {}).get("momentum_buffer") for key in keys]
        pairs = zip(parameter_names, stored, strict=True)
        return {"momentum": {name: x for name, x in pairs if x is not None}}


def save_checkpoint(
    path: Path,
    *,
    model: nn.Module,
    solver_state: dict[str, Any],
    iteration: int,
    cfg: Config,
    classes: list[str],
) -> None:
    state = model.state_dict()
    for name, tensor in state.items():
        state[name] = tensor.cpu().contiguous()
    content = {
        "format_version": FORMAT_VERSION,
        "model": state,
        "iteration": iteration,
        "config": cfg.to_dict(),
        "classes": classes,
        "optimizer": solver_state,
    }
    with replacing(path) as file:
        torch.save(content, file)
    write_text(path.parent / POINTER, str(path.resolve()))


def newest_checkpoint(folder: Path) -> Path | None:
    """Follow `last_checkpoint` by its file name, so that a run's folder can be moved."""
    if not (folder / POINTER).is_file():
        return None
    return (
        folder
        / read_text(folder / POINTER, "pointer").strip().replace("\\", "/").rpartition("/")[2]
    )


def read_checkpoint(path: Path) -> Checkpoint:
    content = open_container(path)
    weights = interpret(str(path), content)
    optimizer = content.get("optimizer") or {"momentum": {}}
    return Checkpoint(
        path, weights, int(content.get("iteration", 0)), content.get("config"), optimizer
    )
