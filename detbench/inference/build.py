"""Builds a detector's surroundings from a config."""

from functools import cache

import torch
from yacs.config import CfgNode

from detbench.console import log
from detbench.errors import first_line
from detbench.inference.augmented import AugmentedDetector, Unresized
from detbench.inference.detect import Detector, Resizer
from detbench.modeling.detector import GeneralizedRCNN
from detbench.ops.kernels.check import check_kernels
from detbench.ops.ways import KERNELS, PLAIN, Way


def build_resizer(cfg: CfgNode) -> Resizer:
    sides = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    return Resizer(*sides, cfg.DATALOADER.SIZE_DIVISIBILITY)


def build_inference(cfg: CfgNode, model: GeneralizedRCNN, dtype: torch.dtype) -> Detector:
    threshold, resizer = cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD, build_resizer(cfg)
    wanted = model.device.type == "cuda" and cfg.ACCELERATE != "off"
    way = _quickest_way(model.device) if wanted else PLAIN
    if not (node := cfg.TEST.BBOX_AUG).ENABLED:
        return Detector(model, resizer, dtype, threshold, way)
    scales = [(resizer, node.H_FLIP)]
    others = (Resizer(side, node.MAX_SIZE, resizer.multiple) for side in node.SCALES)
    scales += [(other, node.SCALE_H_FLIP) for other in others]
    views = [(own, mirrored) for own, both in scales for mirrored in (False, True)[: 1 + both]]
    return AugmentedDetector(model, Unresized(0, 0, 1), dtype, threshold, way, views)


@cache
def _quickest_way(device: torch.device) -> Way:
    try:
        check_kernels(device)
    except Exception as error:  # Compilers and drivers fail in many ways.
        log.warning(f"Detecting in the plain way, since the kernels fail: {first_line(error)}")
        return PLAIN
    return KERNELS
