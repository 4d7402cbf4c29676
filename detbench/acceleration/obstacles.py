"""Finds what keeps a model from running with fixed shapes."""

import inspect

from torch import nn

from detbench.modeling.backbone.resnet import Res5
from detbench.modeling.components import Component, components_of
from detbench.modeling.detector import GeneralizedRCNN
from detbench.modeling.pooler import Pooler
from detbench.norms.apex import ApexAdapter
from detbench.norms.kinds import live_norms


def fixed_shape_obstacle(model: GeneralizedRCNN) -> str | None:
    """Describe the first obstacle, or return None if the model can take the fast path."""
    components = components_of(model)
    for component in components:
        if component.is_plugin and not getattr(component.module, "fixed_shapes", False):
            return f"the plug-in's {component.name} does not set `fixed_shapes = True`"
    for module in model.modules():
        if any(isinstance(x, Pooler) and x.pooling.ratio == 0 for x in vars(module).values()):
            return "POOLER_SAMPLING_RATIO 0 makes the work depend on each RoI's size"
        if isinstance(module, Res5) and live_norms(module):
            return "padded RoIs would enter the statistics of res5's live batch norms"
    for component in components:
        for norm in component.norms:
            if obstacle := _obstacle_in_norm(norm, component):
                return obstacle
    return None


def _obstacle_in_norm(norm: nn.Module, component: Component) -> str | None:
    if isinstance(norm, ApexAdapter):
        return "apex's layer replaces its statistics' tensors each step; SyncBN does not"
    # A plug-in's head that sets `fixed_shapes` has promised to deal with padded RoIs itself.
    gets_padded_rois = component.on_rois and not component.is_plugin
    if gets_padded_rois and "valid" not in inspect.signature(norm.forward).parameters:
        kind = type(norm).__name__
        return f"the {component.name}'s {kind} takes no `valid` mask for padded RoIs"
    return None
