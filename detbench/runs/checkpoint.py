"""Finds and reads the checkpoint that a run goes on from."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detbench.config.load import stored_config
from detbench.config.node import Config
from detbench.console import log
from detbench.errors import InputError, some
from detbench.files import read_text
from detbench.weights.containers import DamagedFile, open_container
from detbench.weights.read import parse_weights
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
        ours = "format_version" in self.content
        return stored_config(self.content, str(self.path)) if ours else None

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
    pointer = read_text(folder / POINTER, "pointer").strip() if (folder / POINTER).is_file() else ""
    tried = []
    for path in candidates(folder, pointer):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedFile as error:
            log.warning(
                f"{path} is damaged or missing ({error.cause}); looking for the one before."
            )
            tried.append(path.name)
            continue
        if not pointer and checkpoint.config is None:
            raise InputError(
                f"OUTPUT_DIR holds {path}, which is no part of a run there and could be "
                "overwritten. Choose another OUTPUT_DIR."
            )
        return checkpoint
    if tried:
        raise InputError(
            f"No checkpoint in {folder} can be read ({some(tried)}). Restore one, or start anew "
            "in another OUTPUT_DIR."
        )
    return None


def candidates(folder: Path, pointer: str) -> Iterator[Path]:
    # Only the name is followed, so that a run's folder can be moved.
    named = folder / pointer.replace("\\", "/").rpartition("/")[2]
    if pointer:
        yield named
    steps = {x: step_in_name(x.name) for x in folder.glob("model_*.pth") if step_in_name(x.name)}
    for path in (folder / FINAL, folder / BEST):
        if path.exists() and path != named:
            steps[path] = math.inf  # A damaged one comes first, to be warned of.
            with suppress(DamagedFile):
                steps[path] = read_checkpoint(path).iteration
    limit = step_in_name(named.name) or math.inf
    newest_first = sorted(steps, key=lambda x: (steps[x], x.name != BEST), reverse=True)
    yield from (x for x in newest_first if x != named and steps[x] <= limit)


def step_in_name(name: str) -> float:
    match = re.fullmatch(r"model_(\d+)\.pth", name)
    return int(match[1]) if match else 0


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise DamagedFile(path, "no such file")
    if zipfile.is_zipfile(path):  # torch.load does not notice a flipped bit.
        try:
            with zipfile.ZipFile(path) as archive:
                intact = archive.testzip() is None
        except Exception:  # A damaged header can make zipfile raise anything.
            intact = False
        if not intact:
            raise DamagedFile(path, "its checksum is wrong")
    content = open_container(path)
    return Checkpoint(path, parse_weights(str(path), content), content)
