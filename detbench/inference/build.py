"""Builds a detector's surroundings from a config."""

import torch
from yacs.config import CfgNode

from detbench.inference.detect import Detector, Resizer
from detbench.modeling.detector import GeneralizedRCNN


def build_resizer(cfg: CfgNode) -> Resizer:
    sides = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    return Resizer(*sides, cfg.DATALOADER.SIZE_DIVISIBILITY)


def build_inference(cfg: CfgNode, model: GeneralizedRCNN, dtype: torch.dtype) -> Detector:
    threshold = cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD
    return Detector(model, build_resizer(cfg), dtype, threshold)
