"""Finds each part's norms, whatever their class."""

from collections.abc import Iterator

from torch import nn

from detbench.modeling.backbone.deformable import DeformableConv
from detbench.modeling.backbone.resnet import ResNet
from detbench.modeling.detector import GeneralizedRCNN


def parts_of(model: GeneralizedRCNN) -> dict[str, nn.Module]:
    body, fpn = model.backbone.body, model.backbone.fpn
    parts = dict(body.named_children()) if isinstance(body, ResNet) else {"backbone": body}
    heads = {f"{name} head": head for name, head in model.heads.items()}
    return parts | ({} if fpn is None else {"FPN": fpn}) | heads


def plugin_parts(model: GeneralizedRCNN) -> dict[str, nn.Module]:
    own = ["backbone", *(f"{x} head" for x in getattr(model.roi_heads, "plugins", ()))]
    return {name: part for name, part in parts_of(model).items() if name in own}


def norms_by_part(model: GeneralizedRCNN) -> dict[str, list[nn.Module]]:
    return {name: list(_norms(part)) for name, part in parts_of(model).items()}


def _norms(module: nn.Module) -> Iterator[nn.Module]:
    """A norm is what follows a convolution or a linear layer without a bias."""
    previous = None
    for child in module.children():
        if isinstance(previous, nn.Conv2d | nn.Linear | DeformableConv) and previous.bias is None:
            yield child
        else:
            yield from _norms(child)
        previous = child
