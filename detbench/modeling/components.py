"""Lists the components of a detector, each with its norms."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from detbench.modeling.backbone.deformable import DeformableConv
from detbench.modeling.backbone.resnet import ResNet
from detbench.modeling.detector import GeneralizedRCNN


class Component(NamedTuple):
    """A stage of the body, the FPN or a RoI head."""

    name: str  # as the log shows it
    module: nn.Module
    on_rois: bool = False  # Its rows are RoIs, not images.
    is_plugin: bool = False

    @property
    def norms(self) -> list[nn.Module]:
        return list(_norms(self.module))


def components_of(model: GeneralizedRCNN) -> list[Component]:
    """List the components from input to output. The RPN has no norm, and is left out."""
    body = model.backbone.body
    if isinstance(body, ResNet):
        components = [Component(name, stage) for name, stage in body.named_children()]
    else:
        components = [Component("backbone", body, is_plugin=True)]
    if model.backbone.fpn is not None:
        components.append(Component("FPN", model.backbone.fpn))
    plugins = getattr(model.roi_heads, "plugins", ())
    for name, head in model.heads.items():
        components.append(Component(f"{name} head", head, on_rois=True, is_plugin=name in plugins))
    return components


def _norms(module: nn.Module) -> Iterator[nn.Module]:
    """A norm is what follows a convolution or a linear layer without a bias."""
    previous = None
    for child in module.children():
        if isinstance(previous, nn.Conv2d | nn.Linear | DeformableConv) and previous.bias is None:
            yield child
        else:
            yield from _norms(child)
        previous = child
