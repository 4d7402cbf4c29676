"""Checks that involve several keys, made before anything is built."""

from typing import Any

from detbench.config.keys import KEYS, RES5
from detbench.config.node import Config
from detbench.console import log
from detbench.errors import InputError
from detbench.modeling.backbone.build import STRIDES, split_body


def check_consistency(cfg: Config) -> None:
    model = cfg.MODEL
    for name, key in KEYS.items():
        if problem := key.problem(cfg.at(name)):
            raise InputError(f"{name} is {cfg.at(name)!r}, but {problem}")
    body = model.BACKBONE.CONV_BODY
    strides = STRIDES[split_body(body)[1]]
    if has_basic_blocks(cfg):
        for name in ("MODEL.RESNETS.NUM_GROUPS", "MODEL.RESNETS.WIDTH_PER_GROUP"):
            _require(cfg, name, KEYS[name].default, f"{body} has no bottlenecks")
    for name in ("STAGE_WITH_CONTEXT", "STAGE_WITH_DCN"):
        if any(model.RESNETS[name][: max(0, model.BACKBONE.FREEZE_CONV_BODY_AT - 1)]):
            raise InputError(
                f"MODEL.RESNETS.{name} names a frozen stage, where the addition could never "
                "learn. Leave that stage out, or lower MODEL.BACKBONE.FREEZE_CONV_BODY_AT."
            )
    first = "MODEL.RETINANET" if model.RETINANET_ON else "MODEL.RPN"
    strides_key = f"{first}.ANCHOR_STRIDE{'S' * model.RETINANET_ON}"
    _require(cfg, strides_key, strides, f"{body} has other strides")
    if not model.RETINANET_ON:
        _require(cfg, "MODEL.RPN.USE_FPN", len(strides) > 1, f"the body is {body}")
    if len(strides) > 1 or model.RETINANET_ON:
        _check_anchor_sizes(cfg, f"{first}.ANCHOR_SIZES", len(strides))
    for section in (first, "MODEL.ROI_HEADS"):
        _check_sampling(cfg.at(section), section)
    if model.RETINANET_ON or model.RPN_ONLY:
        for name in ("MODEL.MASK_ON", "MODEL.KEYPOINT_ON", "MODEL.ROI_HEADS.PLUGIN_HEADS"):
            _require(cfg, name, KEYS[name].default, "RetinaNet and RPNs have no RoI heads")
        if not model.RETINANET_ON:
            _require(cfg, "TEST.BBOX_AUG.ENABLED", False, "it does not apply to proposals")
    else:
        _check_heads(cfg, tuple(1 / stride for stride in strides))
    _check_expected_results(cfg.TEST.EXPECTED_RESULTS)
    if 1 in cfg.SOLVER.STEPS and any(0 < x < 1 for x in cfg.SOLVER.STEPS):
        raise InputError(
            "SOLVER.STEPS has 1 among fractions, where it would mean step 1. Remove it."
        )
    if cfg.SOLVER.EARLY_STOP and not cfg.SOLVER.TEST_PERIOD:
        raise InputError("SOLVER.EARLY_STOP counts evaluations. Set SOLVER.TEST_PERIOD too.")


def _require(cfg: Config, name: str, value: Any, reason: str) -> None:
    if cfg.at(name) != value:
        raise InputError(f"{name} is {cfg.at(name)!r}, but {reason}. Set it to {value!r}.")


def _check_heads(cfg: Config, scales: tuple[float, ...]) -> None:
    model, body = cfg.MODEL, cfg.MODEL.BACKBONE.CONV_BODY
    heads = {"BOX": True, "MASK": model.MASK_ON, "KEYPOINT": model.KEYPOINT_ON}
    others = {"BOX": "FPN2MLPFeatureExtractor", "MASK": "MaskRCNNFPNFeatureExtractor"}
    for head in (head for head, wanted in heads.items() if wanted):
        name, node = f"MODEL.ROI_{head}_HEAD", model[f"ROI_{head}_HEAD"]
        if scales[: len(node.POOLER_SCALES)] != node.POOLER_SCALES:
            _require(cfg, f"{name}.POOLER_SCALES", scales[:4], f"{body} has other levels")
        side, res5 = node.POOLER_RESOLUTION, node.FEATURE_EXTRACTOR == RES5
        if res5 and not body.endswith("C4"):
            _require(cfg, f"{name}.FEATURE_EXTRACTOR", others[head], f"{body} has its own res5")
        if res5 and (node.NORM_FUNC or node.USE_GN):
            raise InputError(
                f"{name} has a norm set, but res5 takes MODEL.RESNETS.NORM_FUNC. Set that."
            )
        if head == "BOX":
            continue
        if not (res5 and model.ROI_BOX_HEAD.FEATURE_EXTRACTOR == RES5):
            _require(cfg, f"{name}.SHARE_BOX_FEATURE_EXTRACTOR", False, "the heads differ")
        side = model.ROI_BOX_HEAD.POOLER_RESOLUTION if node.SHARE_BOX_FEATURE_EXTRACTOR else side
        side = -(-side // 2) if res5 and model.RESNETS.RES5_DILATION == 1 else side
        side *= {"MaskRCNNC4Predictor": 2, "KeypointRCNNPredictor": 4}.get(node.PREDICTOR, 1)
        _require(cfg, f"{name}.RESOLUTION", side, f"the head's output is {side} wide")


def warn_of_idle_keys(cfg: Config) -> None:
    """Name the settings that another setting leaves without effect."""
    idle: dict[str, str] = {}
    if cfg.SOLVER.LR_DECAY == "cosine":
        idle |= dict.fromkeys(("SOLVER.STEPS", "SOLVER.GAMMA"), "SOLVER.LR_DECAY step")
    if cfg.MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR == "FPN2MLPFeatureExtractor":
        leaves = ("DILATION", "NUM_STACKED_CONVS", "CONV_HEAD_DIM")
        names = (f"MODEL.ROI_BOX_HEAD.{x}" for x in leaves)
        idle |= dict.fromkeys(names, "FEATURE_EXTRACTOR FPNXconv1fcFeatureExtractor")
    if not any(cfg.MODEL.RESNETS.STAGE_WITH_CONTEXT):
        names = (f"MODEL.RESNETS.CONTEXT_{x}" for x in ("RATIO", "FUSION"))
        idle |= dict.fromkeys(names, "MODEL.RESNETS.STAGE_WITH_CONTEXT")
    if not cfg.MODEL.RETINANET_ON:
        idle["TEST.DETECTIONS_PER_IMG"] = "RetinaNet; R-CNNs read MODEL.ROI_HEADS' key of that name"
    if cfg.SOLVER.MAX_EPOCHS and "SOLVER.MAX_ITER" in cfg.chosen():
        log.warning("SOLVER.MAX_EPOCHS has no effect, since SOLVER.MAX_ITER is set too.")
    for name, needs in idle.items():
        if cfg.at(name) != KEYS[name].default:
            log.warning(f"{name} has no effect without {needs}.")


def has_basic_blocks(cfg: Config) -> bool:
    return cfg.MODEL.BACKBONE.CONV_BODY.startswith(("R-18-", "R-34-"))


def _check_anchor_sizes(cfg: Config, name: str, levels: int) -> None:
    per_level = {len(size) if isinstance(size, tuple) else 1 for size in cfg.at(name)}
    if len(cfg.at(name)) != levels or len(per_level) > 1 or 0 in per_level:
        raise InputError(
            f"{name} is {cfg.at(name)}, but the body has {levels} levels. Give one size for each, "
            "or equally many for each."
        )


def _check_sampling(node: Any, section: str) -> None:
    if node.BG_IOU_THRESHOLD > node.FG_IOU_THRESHOLD:
        raise InputError(
            f"{section}.BG_IOU_THRESHOLD ({node.BG_IOU_THRESHOLD}) is above FG_IOU_THRESHOLD "
            f"({node.FG_IOU_THRESHOLD}), so a box could be both. Lower it."
        )
    if "POSITIVE_FRACTION" in node and node.BATCH_SIZE_PER_IMAGE * node.POSITIVE_FRACTION < 1:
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
