"""What can keep a model from running with fixed shapes."""

import inspect

from torch import nn

from detbench.modeling.detector import GeneralizedRCNN
from detbench.modeling.parts import norms_by_part
from detbench.norms.apex import ApexAdapter


def fixed_shape_obstacle(model: nn.Module) -> str | None:
    assert isinstance(model, GeneralizedRCNN)
    for head in model.roi_heads.children():
        if head.pooler.pooling.ratio == 0:  # type: ignore[union-attr]
            return "POOLER_SAMPLING_RATIO 0 makes the work depend on each RoI's size"
    for part, norms in norms_by_part(model).items():
        for norm in norms:
            if isinstance(norm, ApexAdapter):
                return "apex's layer replaces its statistics' tensors each step; SyncBN does not"
            if part.endswith("head") and "valid" not in inspect.signature(norm.forward).parameters:
                return f"the {part}'s {type(norm).__name__} takes no `valid` mask for padded RoIs"
    return None
