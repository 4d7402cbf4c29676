"""Fills the keys that the user left unset from the weights and the data."""

import math
import os
import re
from typing import Any

from detbench.assembly.consistency import check_consistency, has_basic_blocks
from detbench.config.batch_size import counts_epochs, scaled_to_batch
from detbench.config.keys import KEYS
from detbench.config.load import convert_settings
from detbench.config.node import Config
from detbench.config.plugins import import_catalog, import_plugins
from detbench.console import log
from detbench.errors import InputError, some
from detbench.norms.registry import NORM_FUNC
from detbench.registry import BACKBONES, LEGACY_CATALOG, ROI_HEADS
from detbench.weights.record import CONVENTIONS, NORM_KEYS, Weights

CLASS_KEYS = ("MODEL.ROI_BOX_HEAD.NUM_CLASSES", "MODEL.RETINANET.NUM_CLASSES")
KEYPOINTS_KEY = "MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES"


def resolve(cfg: Config) -> Config:
    """Check a config, and derive what needs neither weights nor data. Always the first step."""
    import_plugins(KEYS["PLUGINS"].convert(cfg.PLUGINS))
    # Listing these keys keeps them unset in a saved config.yml, whatever it is used with.
    unset = (*CONVENTIONS, *CLASS_KEYS, KEYPOINTS_KEY, "DATALOADER.NUM_WORKERS")
    derived = {name: KEYS[name].default for name in unset}
    chosen = convert_settings(cfg.chosen().items(), "the config")
    for name in ("DATALOADER.CANVASES", "DTYPE"):
        if chosen.get(name) == KEYS[name].default:  # which asks for it to be derived
            del chosen[name]
    cfg = Config.of(chosen | {"OUTPUT_DIR": os.path.expanduser(cfg.OUTPUT_DIR)}, derived)
    cfg = scaled_to_batch(cfg)
    LEGACY_CATALOG.module = import_catalog(cfg.PATHS_CATALOG)
    check_consistency(cfg)
    width = "MODEL.RESNETS.RES2_OUT_CHANNELS"
    return cfg.deriving({width: 64 if has_basic_blocks(cfg) else KEYS[width].default})


def follow_weights(cfg: Config, weights: Weights) -> Config:
    """Adopt the weights' conventions. A key that the user set against them is an error."""
    expected = convert_settings(weights.expects.items(), weights.source)
    suggested = convert_settings(weights.suggests.items(), weights.source)
    conflicts = [
        f"{name} is {value!r}, but they expect {expected[name]!r}"
        for name, value in cfg.chosen().items()
        if name in expected and not _same(value, expected[name])
    ]
    if conflicts:
        message = f"The config contradicts the weights {weights.source} ({weights.format}): "
        message += "; ".join(conflicts) + "."
        if cfg.MODEL.WEIGHT_CHECK:
            raise InputError(
                f"{message} Remove these keys, and they follow the weights. If you know better, "
                "set MODEL.WEIGHT_CHECK False."
            )
        log.warning(f"{message} Going by the config, since MODEL.WEIGHT_CHECK is off.")
    for norm_key in NORM_KEYS:  # A legacy key that chooses a norm is a choice too.
        legacy = (norm_key.replace("NORM_FUNC", x) for x in ("USE_GN", "STEM_FUNC", "TRANS_FUNC"))
        if any(name in KEYS and cfg.at(name) != KEYS[name].default for name in legacy):
            suggested.pop(norm_key, None)
    cfg = cfg.deriving(suggested | expected)
    check_plugins(cfg, weights)
    if weights.doubt and not any(name in cfg.chosen() for name in CONVENTIONS[:3]):
        assumed = ", ".join(f"{name} {cfg.at(name)}" for name in CONVENTIONS)
        log.warning(
            f"{weights.source}: {weights.doubt}. Assuming {assumed}; set those that are wrong."
        )
    taken = (name for name in suggested | expected if name in cfg.derived)
    changed = [f"{name} {cfg.at(name)}" for name in taken if cfg.at(name) != KEYS[name].default]
    if changed:
        log.info(f"From the weights: {', '.join(changed)}")
    return cfg


def check_plugins(cfg: Config, weights: Weights) -> None:
    """A checkpoint never imports code. It names the plug-ins that it was trained with."""
    network = re.sub("-FPN(-RETINANET)?$", "", cfg.MODEL.BACKBONE.CONV_BODY)
    missing = [f"the norm {cfg.at(x)}" for x in NORM_KEYS if cfg.at(x) not in ("", *NORM_FUNC)]
    missing += [f"the head {x}" for x in cfg.MODEL.ROI_HEADS.PLUGIN_HEADS if x not in ROI_HEADS]
    missing += [f"the backbone {network}"] * (network not in BACKBONES and network[:2] != "R-")
    if missing and weights.stored and (plugins := weights.stored["plugins"]):
        raise InputError(
            f"{weights.source} needs {some(dict.fromkeys(missing))}, from its plug-ins: "
            f"{some(plugins)}. A checkpoint never imports code. If you trust them, list them in "
            "PLUGINS (for predict and export: --set PLUGINS FILE.py), or install their package."
        )


def follow_classes(cfg: Config, count: int, origin: str, outputs: int = 0) -> Config:
    """Size the predictors for `count` classes, which `origin` has, or for more `outputs`."""
    if cfg.MODEL.RPN_ONLY and not cfg.MODEL.RETINANET_ON:
        return cfg
    key = CLASS_KEYS[cfg.MODEL.RETINANET_ON]
    cfg = cfg.deriving({key: max(count, outputs) + 1})
    if cfg.at(key) != count + 1:
        message = (
            f"{key} is {cfg.at(key)}, but {origin} has {count} classes, which makes {count + 1} "
            f"with the background. Remove the key, and it follows {origin}."
        )
        if cfg.at(key) < count + 1:
            raise InputError(message)
        log.warning(f"{message} The spare outputs are not used.")
    return cfg


def follow_keypoints(cfg: Config, count: int, origin: str) -> Config:
    if not cfg.MODEL.KEYPOINT_ON or not count:
        return cfg
    cfg = cfg.deriving({KEYPOINTS_KEY: count})
    for key, found in (
        (KEYPOINTS_KEY, cfg.at(KEYPOINTS_KEY)),
        ("TEST.KEYPOINT_SIGMAS", len(cfg.TEST.KEYPOINT_SIGMAS)),
    ):
        if found not in (0, count):
            raise InputError(
                f"{key} is for {found} keypoints, but {origin} has {count}. Remove the key."
            )
    return cfg


def follow_epochs(cfg: Config, images: int) -> Config:
    if not counts_epochs(cfg):
        return cfg
    steps = math.ceil(round(cfg.SOLVER.MAX_EPOCHS * images / cfg.SOLVER.IMS_PER_BATCH, 6))
    return cfg.deriving({"SOLVER.MAX_ITER": max(steps, 1)})


def _same(a: Any, b: Any) -> bool:
    """Compare settings, allowing for the rounding with which people copy a mean."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return math.isclose(a, b, rel_tol=1e-3) if isinstance(a, float) else a == b
