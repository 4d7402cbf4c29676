"""Builds models and loads weights for a config, and for callers in Python."""

import os
from dataclasses import replace

from detbench.config.load import checked
from detbench.config.node import Config
from detbench.config.plugins import import_plugins
from detbench.config.resolve import follow_weights, resolve
from detbench.console import log
from detbench.data.coco import Annotations
from detbench.engine.norm_upkeep import uncalibrated_layers
from detbench.errors import InputError
from detbench.modeling.build import build_detector, build_normalize
from detbench.modeling.detector import GeneralizedRCNN
from detbench.weights.load import LoadReport, load_into
from detbench.weights.read import read_weights
from detbench.weights.record import ANCHOR_KEYS, NORM_KEYS, Weights


def build_model(cfg: Config) -> GeneralizedRCNN:
    """Build a config's model on the CPU, with random weights. No weights or data are opened."""
    cfg = resolve(cfg).deriving(cfg.derived)
    import_plugins(cfg.PLUGINS)
    model = build_detector(cfg)
    vars(model)["cfg"] = cfg  # for `load_weights`
    return model


def load_weights(model: GeneralizedRCNN, source: str | os.PathLike[str]) -> LoadReport:
    """Load anything that `MODEL.WEIGHT` can name into a model from `build_model`.

    Preprocessing and stride placement follow the weights, where the config left them unset.
    """
    if "cfg" not in vars(model):
        raise InputError("load_weights takes a model that build_model made.")
    weights, built = read_weights(os.fspath(source)), vars(model)["cfg"]
    cfg = follow_weights(built, weights)
    if cfg.MODEL.GEOMETRY != built.MODEL.GEOMETRY:
        raise InputError(
            f"{source} was trained with MODEL.GEOMETRY {cfg.MODEL.GEOMETRY}, but the model was "
            f"built with {built.MODEL.GEOMETRY}. Set that key before calling build_model."
        )
    report = load_for(cfg, model, weights)
    model.normalize = build_normalize(cfg).to(model.device)
    model.backbone.body.place_strides(in_1x1=cfg.MODEL.RESNETS.STRIDE_IN_1X1)
    if layers := uncalibrated_layers(model, weights):
        log.warning(
            f"{source} has folded or frozen statistics in {len(layers)} layers that are live batch "
            "norms here. That is right in eval mode only. To train, give it as MODEL.WEIGHT to "
            "train(), which recalibrates them."
        )
    return report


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
    if changed and whole:
        log.warning(
            f"{weights.source} was trained with other settings, so its results will differ: "
            + "; ".join(f"{name} {stored[name]}, not {cfg.at(name)}" for name in changed)
        )
    if set(changed) & set(ANCHOR_KEYS):
        tensors = {name: x for name, x in weights.tensors.items() if "cell_anchors" not in name}
        weights = replace(weights, tensors=tensors)
    return load_into(model, weights, classes=classes, whole=whole, check=cfg.MODEL.WEIGHT_CHECK)


def with_legacy_classes(weights: Weights, data: Annotations) -> Weights:
    """A legacy detector stores no classes: its labels count the annotation file's entries."""
    if weights.classes is None and weights.class_count == len(data.listed_names):
        return replace(weights, classes=data.listed_names)
    return weights
