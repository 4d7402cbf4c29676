"""Builds models and loads weights for a config, and for callers in Python."""

import os
from collections.abc import Iterator
from dataclasses import replace

from detbench.assembly.calibration import calibrate, uncalibrated_layers
from detbench.assembly.model import load_for
from detbench.assembly.resolve import follow_weights, resolve
from detbench.config.node import Config
from detbench.console import log
from detbench.data.annotations.table import Annotations
from detbench.data.build import build_datasets, build_train_loader, build_training_set
from detbench.data.catalog import is_absent
from detbench.data.dataset import class_names
from detbench.errors import InputError
from detbench.modeling.backbone.resnet import place_strides
from detbench.modeling.build import build_detector, build_normalize
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.state import in_mode
from detbench.structures import Batch
from detbench.weights.load import LoadReport
from detbench.weights.read import read_weights
from detbench.weights.record import ANCHOR_KEYS, NORM_KEYS, Weights

# What a built model can take on from its weights; its norms and anchors come with the tensors.
_ADOPTED_ON_LOADING: tuple[str, ...] = (
    "INPUT.",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.BATCH_NORM.",
)
_ADOPTED_ON_LOADING += NORM_KEYS + ANCHOR_KEYS


def build_model(cfg: Config) -> GeneralizedRCNN:
    """Build a config's model on the CPU, with random weights. No weights or data are opened."""
    cfg = resolve(cfg).deriving(cfg.derived)
    model = build_detector(cfg)
    vars(model)["cfg"] = cfg  # for `load_weights`
    return model


def load_weights(model: GeneralizedRCNN, source: str | os.PathLike[str]) -> LoadReport:
    """Load anything that `MODEL.WEIGHT` can name into a model from `build_model`.

    Preprocessing and stride placement follow the weights, where the config left them unset.
    Frozen or folded norms that are live in the model are recalibrated on `DATASETS.TRAIN`.
    """
    if "cfg" not in vars(model):
        raise InputError("load_weights takes a model that build_model made.")
    weights, built = read_weights(os.fspath(source)), vars(model)["cfg"]
    cfg = follow_weights(built, weights)
    if late := [
        x for x in cfg.derived if cfg.at(x) != built.at(x) and not x.startswith(_ADOPTED_ON_LOADING)
    ]:
        raise InputError(
            f"{source} was trained with {', '.join(f'{x} {cfg.at(x)}' for x in late)}, but the "
            "model was built otherwise. Set that in the config before calling build_model."
        )
    report = load_for(cfg, model, weights)
    model.normalize = build_normalize(cfg).to(model.normalize.mean)
    place_strides(model, in_1x1=cfg.MODEL.RESNETS.STRIDE_IN_1X1)
    with in_mode(model, training=True):
        _calibrate_if_possible(cfg, model, weights)
    return report


def _calibrate_if_possible(cfg: Config, model: GeneralizedRCNN, weights: Weights) -> None:
    def batches(steps: int) -> Iterator[Batch]:
        datasets, _ = build_datasets(cfg, train=True, test=False)
        examples = build_training_set(cfg, datasets, class_names(datasets))
        examples.check()
        return build_train_loader(cfg, examples, pin=False)(0, steps)

    if not (cfg.MODEL.RECALIBRATE_NORMS and all(map(is_absent, cfg.DATASETS.TRAIN))):
        calibrate(cfg, model, weights, batches)
    elif layers := uncalibrated_layers(model, weights):
        log.warning(
            f"{weights.source} has folded or frozen statistics in {len(layers)} layers that are "
            "live batch norms here, and there is no training data to recalibrate them on. The "
            "model is right in eval mode only. Before training it, set DATASETS.TRAIN."
        )


def with_legacy_classes(weights: Weights, data: Annotations) -> Weights:
    """A legacy detector stores no classes: its labels count the annotation file's entries."""
    if weights.classes is None and weights.class_count == len(data.listed_names):
        return replace(weights, classes=data.listed_names)
    return weights
