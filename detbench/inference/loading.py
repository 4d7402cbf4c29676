"""Puts a config and a weights file together into a model."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detbench.config.load import checked, load_config, stored_config
from detbench.config.node import Config
from detbench.config.resolve import (
    check_plugins,
    follow_classes,
    follow_keypoints,
    follow_weights,
    resolve,
)
from detbench.console import log
from detbench.data.catalog import locate
from detbench.data.coco import read_coco
from detbench.errors import InputError
from detbench.modeling.build import build_detector
from detbench.modeling.detector import GeneralizedRCNN
from detbench.weights.load import LoadReport, load_into
from detbench.weights.read import read_weights
from detbench.weights.record import ANCHOR_KEYS, KEYPOINTS, NORM_KEYS, Weights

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
        model.keep = replace(model.keep, min_score=float(below))
    classes = ["object"] if model.only_proposes else classes
    return cfg, model.eval(), classes or _legacy_names(cfg, weights.class_count or 0)


def _file_of(checkpoint: str | os.PathLike[str]) -> str:
    inside = (Path(checkpoint).expanduser() / f"model_{x}.pth" for x in ("best", "final"))
    return next((str(x) for x in inside if x.is_file()), os.fspath(checkpoint))


def _legacy_names(cfg: Config, count: int) -> list[str]:
    """A legacy detector stores no classes: its labels count the annotation file's entries."""
    for spec in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        with suppress(InputError):
            location = locate(spec)
            if len(names := read_coco(location.file, location.content).listed_names) == count:
                return [name or "background" for name in names]
    log.warning(
        "The checkpoint has no class names, so its labels stand in. For the names, set "
        "DATASETS.TRAIN to the annotation file that it was trained on."
    )
    return [str(label) for label in range(1, count + 1)]


def load_trained(cfg: Config, weights: Weights) -> tuple[Config, GeneralizedRCNN, list[str] | None]:
    """Return a resolved config, its model with every layer loaded, and the classes if stored."""
    cfg = follow_weights(cfg, weights)
    if weights.class_count is not None:
        cfg = follow_classes(cfg, weights.class_count, "the checkpoint")
    cfg = follow_keypoints(cfg, len(weights.tensors.get(KEYPOINTS, ())), "the checkpoint")
    model = build_detector(cfg)
    load_for(cfg, model, weights, whole=True)
    return cfg, model, weights.classes


def load_for(
    cfg: Config,
    model: GeneralizedRCNN,
    weights: Weights,
    *,
    classes: list[str] | None = None,
    whole: bool = False,
) -> LoadReport:
    """Load weights into the model of a resolved config. Anchors that the user changed stay."""
    stored = checked(weights.suggests.items(), weights.source)
    changed = [name for name, x in stored.items() if x != cfg.at(name) and name not in NORM_KEYS]
    if changed:
        log.warning(
            f"{weights.source} was trained with other settings, so it computes something else "
            "here: " + "; ".join(f"{name} {stored[name]}, not {cfg.at(name)}" for name in changed)
        )
    if set(changed) & set(ANCHOR_KEYS):
        tensors = {name: x for name, x in weights.tensors.items() if "cell_anchors" not in name}
        weights = replace(weights, tensors=tensors)
    return load_into(model, weights, classes=classes, whole=whole, check=cfg.MODEL.WEIGHT_CHECK)
