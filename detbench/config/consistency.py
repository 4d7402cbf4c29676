"""Checks that involve several keys, made before anything is built."""

from typing import Any

from detbench.config.keys import KEYS
from detbench.config.node import Config
from detbench.console import log
from detbench.errors import InputError

_FPN_STRIDES = (4, 8, 16, 32, 64)


def check_consistency(cfg: Config) -> None:
    model = cfg.MODEL
    for name, key in KEYS.items():
        unread = name.startswith("MODEL.ROI_MASK_HEAD.") and not model.MASK_ON
        if not unread and (problem := key.problem(cfg.at(name))):
            raise InputError(f"{name} is {cfg.at(name)!r}, but {problem}")

    def require(name: str, value: Any, reason: str) -> None:
        if cfg.at(name) != value:
            raise InputError(f"{name} is {cfg.at(name)!r}, but {reason}. Set it to {value!r}.")

    require("MODEL.RPN.USE_FPN", True, "the body has an FPN")
    require("MODEL.ROI_HEADS.USE_FPN", True, "the body has an FPN")
    require("MODEL.RPN.ANCHOR_STRIDE", _FPN_STRIDES, "the FPN's levels have other strides")
    if has_basic_blocks(cfg):
        for name in ("MODEL.RESNETS.NUM_GROUPS", "MODEL.RESNETS.WIDTH_PER_GROUP"):
            require(name, KEYS[name].default, f"{model.BACKBONE.CONV_BODY} has no bottlenecks")
    if model.MASK_ON:
        head = model.ROI_MASK_HEAD
        side = head.POOLER_RESOLUTION * (2 if head.PREDICTOR == "MaskRCNNC4Predictor" else 1)
        require("MODEL.ROI_MASK_HEAD.RESOLUTION", side, f"the head's masks are {side} wide")
        require("MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR", False, "the heads differ")
    for section in ["ROI_BOX_HEAD"] + ["ROI_MASK_HEAD"] * model.MASK_ON:
        scales = tuple(1 / stride for stride in _FPN_STRIDES)
        levels = len(model[section].POOLER_SCALES)
        if scales[:levels] != model[section].POOLER_SCALES:
            require(f"MODEL.{section}.POOLER_SCALES", scales[:4], "the FPN's levels differ")
    if any(model.RESNETS.STAGE_WITH_CONTEXT[: max(0, model.BACKBONE.FREEZE_CONV_BODY_AT - 1)]):
        raise InputError(
            "MODEL.RESNETS.STAGE_WITH_CONTEXT names a frozen stage, where the block could never "
            "learn. Leave that stage out, or lower MODEL.BACKBONE.FREEZE_CONV_BODY_AT."
        )
    _check_anchor_sizes(model.RPN.ANCHOR_SIZES)
    for section in ("RPN", "ROI_HEADS"):
        _check_sampling(model[section], f"MODEL.{section}")
    _check_expected_results(cfg.TEST.EXPECTED_RESULTS)
    if cfg.SOLVER.EARLY_STOP and not cfg.SOLVER.TEST_PERIOD:
        raise InputError("SOLVER.EARLY_STOP counts evaluations. Set SOLVER.TEST_PERIOD too.")


def warn_of_idle_keys(cfg: Config) -> None:
    """Name the settings that another setting leaves without effect."""
    idle: dict[str, str] = {}
    if cfg.SOLVER.LR_DECAY == "cosine":
        idle |= dict.fromkeys(("SOLVER.STEPS", "SOLVER.GAMMA"), "SOLVER.LR_DECAY step")
    if cfg.MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR == "FPN2MLPFeatureExtractor":
        names = (
            f"MODEL.ROI_BOX_HEAD.{x}" for x in ("DILATION", "NUM_STACKED_CONVS", "CONV_HEAD_DIM")
        )
        idle |= dict.fromkeys(names, "FEATURE_EXTRACTOR FPNXconv1fcFeatureExtractor")
    if not any(cfg.MODEL.RESNETS.STAGE_WITH_CONTEXT):
        names = (f"MODEL.RESNETS.CONTEXT_{x}" for x in ("RATIO", "FUSION"))
        idle |= dict.fromkeys(names, "MODEL.RESNETS.STAGE_WITH_CONTEXT")
    if cfg.SOLVER.MAX_EPOCHS and "SOLVER.MAX_ITER" in cfg.chosen():
        log.warning("SOLVER.MAX_EPOCHS has no effect, since SOLVER.MAX_ITER is set too.")
    for name, needs in idle.items():
        if cfg.at(name) != KEYS[name].default:
            log.warning(f"{name} has no effect without {needs}.")


def has_basic_blocks(cfg: Config) -> bool:
    return cfg.MODEL.BACKBONE.CONV_BODY.startswith(("R-18-", "R-34-"))


def _check_anchor_sizes(sizes: tuple[Any, ...]) -> None:
    per_level = {len(size) if isinstance(size, tuple) else 1 for size in sizes}
    if len(sizes) != len(_FPN_STRIDES) or len(per_level) > 1 or 0 in per_level:
        raise InputError(
            f"MODEL.RPN.ANCHOR_SIZES is {sizes}, but the FPN has {len(_FPN_STRIDES)} levels. "
            "Give one size for each, or equally many for each."
        )


def _check_sampling(node: Any, section: str) -> None:
    if node.BG_IOU_THRESHOLD > node.FG_IOU_THRESHOLD:
        raise InputError(
            f"{section}.BG_IOU_THRESHOLD ({node.BG_IOU_THRESHOLD}) is above FG_IOU_THRESHOLD "
            f"({node.FG_IOU_THRESHOLD}), so a box could be both. Lower it."
        )
    if node.BATCH_SIZE_PER_IMAGE * node.POSITIVE_FRACTION < 1:
        raise InputError(
            f"{section}.BATCH_SIZE_PER_IMAGE times POSITIVE_FRACTION is below 1, so no object "
            "would be learnt. Raise either."
        )


def _check_expected_results(rows: tuple[Any, ...]) -> None:
    for row in rows:
        try:
            _, _, (mean, std) = row
            float(mean), float(std)
        except (TypeError, ValueError):
            raise InputError(
                f"TEST.EXPECTED_RESULTS has the row {row!r}. Write each as (task, metric, "
                "(mean, std)), such as ('bbox', 'AP', (0.37, 0.002))."
            ) from None
