"""Builds a detector's surroundings from a config."""

import torch

from detbench.acceleration.obstacles import fixed_shape_obstacle
from detbench.config.node import Config
from detbench.inference.augmented import AugmentedPipeline, Unresized
from detbench.inference.pipeline import InferencePipeline, Resizer
from detbench.inference.selfcheck import fast_if_sound
from detbench.modeling.detector import GeneralizedRCNN
from detbench.ops.modes import PLAIN
from detbench.runtime.device import policy_for
from detbench.runtime.precision import inference_dtype


def build_resizer(cfg: Config) -> Resizer:
    sides = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    return Resizer(*sides, cfg.DATALOADER.SIZE_DIVISIBILITY)


def build_pipeline(
    cfg: Config, model: GeneralizedRCNN, dtype: torch.dtype | None = None
) -> InferencePipeline:
    """Unless a `dtype` is given, it follows what the user set, not what training derived."""
    dtype = dtype or inference_dtype(cfg.chosen().get("DTYPE", "auto"), model.device)
    threshold = cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD
    resizer = build_resizer(cfg)
    node = cfg.TEST.BBOX_AUG
    if not node.ENABLED:
        plain = InferencePipeline(model, resizer, dtype, threshold, PLAIN)
        wanted = cfg.ACCELERATE != "off" and policy_for(model.device).supports_graphs
        return fast_if_sound(plain) if wanted and not fixed_shape_obstacle(model) else plain
    scales = [(resizer, node.H_FLIP)]
    others = (Resizer(side, node.MAX_SIZE, resizer.multiple) for side in node.SCALES)
    scales += [(other, node.SCALE_H_FLIP) for other in others]
    views = [(own, mirrored) for own, both in scales for mirrored in (False, True)[: 1 + both]]
    return AugmentedPipeline(model, Unresized(0, 0, 1), dtype, threshold, PLAIN, views)
