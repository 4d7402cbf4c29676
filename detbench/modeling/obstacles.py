"""What can keep a model from running with fixed shapes."""

import inspect

from torch import nn

from detbench.modeling.backbone.resnet import Res5
from detbench.modeling.detector import GeneralizedRCNN
from detbench.modeling.parts import norms_by_part, plugin_parts
from detbench.modeling.pooler import Pooler
from detbench.norms.apex import ApexAdapter
from detbench.norms.kinds import live_norms


def fixed_shape_obstacle(model: nn.Module) -> str | None:
    assert isinstance(model, GeneralizedRCNN)
    for name, module in plugin_parts(model).items():
        if not getattr(module, "fixed_shapes", False):
            return f"the plug-in's {name} does not set `fixed_shapes = True`"
    for module in model.modules():
        if (
            isinstance(pooler := getattr(module, "pooler", None), Pooler)
            and not pooler.pooling.ratio
        ):
            return "POOLER_SAMPLING_RATIO 0 makes the work depend on each RoI's size"
        if isinstance(module, Res5) and live_norms(module):
            return "padded RoIs would enter the statistics of res5's live batch norms"
    for part, norms in norms_by_part(model).items():
        for norm in norms:
            if isinstance(norm, ApexAdapter):
                return "apex's layer replaces its statistics' tensors each step; SyncBN does not"
            ours = part.endswith("head") and part not in plugin_parts(model)
            if ours and "valid" not in inspect.signature(norm.forward).parameters:
                return f"the {part}'s {type(norm).__name__} takes no `valid` mask for padded RoIs"
    return None
