"""Builds a detector's surroundings from a config."""

import torch
from yacs.config import CfgNode

from detbench.inference.augmented import AugmentedDetector, Unresized
from detbench.inference.detect import Detector, Resizer
from detbench.modeling.detector import GeneralizedRCNN


def build_resizer(cfg: CfgNode) -> Resizer:
    sides = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    return Resizer(*sides, cfg.DATALOADER.SIZE_DIVISIBILITY)


def build_inference(cfg: CfgNode, model: GeneralizedRCNN, dtype: torch.dtype) -> Detector:
    threshold, resizer = cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD, build_resizer(cfg)
    if not (node := cfg.TEST.BBOX_AUG).ENABLED:
        return Detector(model, resizer, dtype, threshold)
    scales = [(resizer, node.H_FLIP)]
    others = (Resizer(side, node.MAX_SIZE, resizer.multiple) for side in node.SCALES)
    scales += [(other, node.SCALE_H_FLIP) for other in others]
    views = [(own, mirrored) for own, both in scales for mirrored in (False, True)[: 1 + both]]
    return AugmentedDetector(model, Unresized(0, 0, 1), dtype, threshold, views)
