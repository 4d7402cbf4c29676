"""Builds a detector's surroundings from a config."""

import torch
from yacs.config import CfgNode

from detbench.inference.detect import Detector, Resizer
from detbench.modeling.detector import GeneralizedRCNN


def build_inference(cfg: CfgNode, model: GeneralizedRCNN, dtype: torch.dtype) -> Detector:
    sides = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    resizer = Resizer(*sides, cfg.DATALOADER.SIZE_DIVISIBILITY)
    return Detector(model, resizer, dtype, cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD)
