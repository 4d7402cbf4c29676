"""ResNets under torchvision's names: its own, timm's, and those inside other models (DETR)."""

import re
from dataclasses import replace

from torch import Tensor

from detbench.weights.formats.keymap import rename
from detbench.weights.record import (
    BODY,
    IMAGENET_RGB,
    Weights,
    batch_norms,
    folded_norms,
    untracked_norms,
    usual_eps,
)

EXPECTS = {**IMAGENET_RGB, "MODEL.RESNETS.STRIDE_IN_1X1": False}


def read(source: str, tensors: dict[str, Tensor]) -> Weights | None:
    landmark = "layer1.0.conv1.weight"
    prefixes = [name.removesuffix(landmark) for name in tensors if name.endswith(landmark)]
    if len(prefixes) != 1:
        return None
    prefix = re.escape(prefixes[0])
    rules = [
        (prefix + r"((conv1|bn1)\..+)", BODY + r"stem.\1"),
        (prefix + r"(layer\d\..+)", BODY + r"\1"),
    ]
    renamed, unused = rename(tensors, rules)
    name, eps = "a torchvision or timm ResNet", usual_eps(renamed)
    weights = Weights(source, name, renamed, EXPECTS, unused=unused, norm_eps=eps)
    if "backbone" in prefix and untracked_norms(renamed):  # a detector's, tuned under FrozenBN
        weights = replace(weights, frozen_norms=batch_norms(renamed))
    if folded_norms(renamed):
        doubt = "Its norms are folded, so it may have been converted from Caffe"
        weights = replace(weights, expects={}, suggests=EXPECTS, doubt=doubt)
    return weights
