"""Puts a config and a weights file together into a model."""

from dataclasses import replace

from detbench.assembly.resolve import (
    follow_classes,
    follow_keypoints,
    follow_weights,
)
from detbench.config.load import convert_settings
from detbench.config.node import Config
from detbench.console import log
from detbench.modeling.build import build_detector
from detbench.modeling.detector import GeneralizedRCNN
from detbench.weights.load import LoadReport, load_into
from detbench.weights.record import ANCHOR_KEYS, KEYPOINTS, NORM_KEYS, Weights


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
    stored = convert_settings(weights.suggests.items(), weights.source)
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
