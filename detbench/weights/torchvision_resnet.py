"""ResNets under torchvision's names: its own, timm's, and those inside other models (DETR)."""

import re

from torch import Tensor

from detbench.weights.keymap import rename
from detbench.weights.record import BODY, IMAGENET_RGB, Weights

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
    return Weights(source, "a torchvision or timm ResNet", renamed, EXPECTS, unused=unused)
