"""The settings that a checkpoint stores: making them, reading them, and their plug-ins."""

from typing import Any

from detbench.config.keys import LEAN_MASK_HEAD
from detbench.config.load import convert_settings, is_known
from detbench.config.node import Config
from detbench.config.plugins import plugins_of
from detbench.errors import InputError, some
from detbench.modeling.backbone.build import BUILT_IN_BODIES, timm_architecture, without_neck
from detbench.norms.registry import NORM_FUNC
from detbench.registry import BACKBONES, MASK_HEADS, ROI_HEADS
from detbench.weights.record import NORM_KEYS, StoredSettings, Weights


def settings_to_store(cfg: Config) -> StoredSettings:
    return StoredSettings(config=cfg.to_dict(), derived=list(cfg.derived), plugins=plugins_of(cfg))


def suggested_settings(weights: Weights) -> dict[str, Any]:
    settings = list(weights.suggests.items())
    if weights.stored and weights.stored["plugins"]:
        settings = [setting for setting in settings if is_known(*setting)]
    return convert_settings(settings, weights.source)


def check_plugins(cfg: Config, weights: Weights) -> None:
    """Refuse a checkpoint whose model needs plug-ins that are not loaded, and name them."""
    if weights.stored is None or not weights.stored["plugins"]:
        return
    if missing := _unregistered_names(cfg):
        raise InputError(
            f"{weights.source} needs {some(missing)}, from its plug-ins: "
            f"{some(weights.stored['plugins'])}. A checkpoint never imports code. If you trust "
            "them, add PLUGINS FILE.py to the command, or "
            "install their package."
        )


def _unregistered_names(cfg: Config) -> list[str]:
    missing = []
    for norm in dict.fromkeys(cfg.at(key) for key in NORM_KEYS):
        if norm and norm not in NORM_FUNC:
            missing.append(f"the norm {norm}")
    for head in dict.fromkeys(cfg.MODEL.ROI_HEADS.PLUGIN_HEADS):
        if head not in ROI_HEADS:
            missing.append(f"the head {head}")
    mask_head = cfg.MODEL.ROI_MASK_HEAD.HEAD
    if cfg.MODEL.MASK_ON and mask_head not in ("", LEAN_MASK_HEAD, *MASK_HEADS):
        missing.append(f"the mask head {mask_head}")
    body = without_neck(cfg.MODEL.BACKBONE.CONV_BODY)
    if body not in BACKBONES and body not in BUILT_IN_BODIES and not timm_architecture(body):
        missing.append(f"the backbone {body}")
    return missing
