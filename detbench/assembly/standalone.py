"""Loads a trained detector away from its run, for prediction and export."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detbench.assembly.model import load_trained
from detbench.assembly.resolve import (
    check_plugins,
    resolve,
)
from detbench.config.load import load_config, stored_config
from detbench.config.node import Config
from detbench.console import log
from detbench.data.catalog import locate
from detbench.data.readers import read_annotations
from detbench.errors import InputError
from detbench.modeling.detector import GeneralizedRCNN
from detbench.weights.read import read_weights

# These described the machine that trained. And a file must not choose what code is imported.
_OF_THE_RUN = ("MODEL.DEVICE", "DTYPE", "ACCELERATE", "PLUGINS", "PATHS_CATALOG")


def load_standalone(
    checkpoint: str | os.PathLike[str],
    config: str | os.PathLike[str] | None,
    overrides: Iterable[Any] | Mapping[str, Any],
    threshold: float | None,
) -> tuple[Config, GeneralizedRCNN, list[str]]:
    """Load a detector for use away from its run: its config, the model, and its classes."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"The threshold is {threshold}, but scores go from 0 to 1.")
    own = load_config(config, overrides)
    weights = read_weights(_file_of(checkpoint))
    if not weights.is_detector:
        raise InputError(
            f"{weights.source} ({weights.format}) is a backbone without trained heads, so it "
            "cannot find objects. Train from it as MODEL.WEIGHT, and use that run's checkpoint."
        )
    if not (weights.stored or weights.recipe or config):
        raise InputError(
            f"{weights.source} ({weights.format}) holds no config. Add --config FILE, the one "
            "that it was trained with."
        )
    stored = stored_config(weights.stored, weights.source) if weights.stored else Config.of({})
    if weights.recipe and not config:
        stored = load_config("base/rcnn_fpn.yaml", weights.recipe)
    chosen = {k: x for k, x in stored.chosen().items() if k not in _OF_THE_RUN} | own.chosen()
    check_plugins(Config.of(chosen), weights)
    cfg, model, classes = load_trained(resolve(Config.of(chosen)), weights)
    if threshold is not None:  # The model keeps what is above its limit, and compares in fp32.
        below = np.nextafter(np.float32(threshold), np.float32(0))
        model.postprocessor = replace(model.postprocessor, min_score=float(below))
    classes = ["object"] if model.is_rpn_only else classes
    return cfg, model.eval(), classes or _legacy_names(cfg, weights.class_count or 0)


def _file_of(checkpoint: str | os.PathLike[str]) -> str:
    inside = (Path(checkpoint).expanduser() / f"model_{x}.pth" for x in ("best", "final"))
    return next((str(x) for x in inside if x.is_file()), os.fspath(checkpoint))


def _legacy_names(cfg: Config, count: int) -> list[str]:
    """A legacy detector stores no classes: its labels count the annotation file's entries."""
    for spec in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        with suppress(InputError):
            location = locate(spec)
            if len(names := read_annotations(location).listed_names) == count:
                return [name or "background" for name in names]
    log.warning(
        "The checkpoint has no class names, so its labels stand in. For the names, set "
        "DATASETS.TRAIN to the annotation file that it was trained on."
    )
    return [str(label) for label in range(1, count + 1)]
