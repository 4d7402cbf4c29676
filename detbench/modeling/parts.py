"""Finds each part's norms, whatever their class."""

from collections.abc import Iterator

from torch import nn

from detbench.modeling.detector import GeneralizedRCNN


def parts_of(model: GeneralizedRCNN) -> dict[str, nn.Module]:
    parts = dict(model.backbone.body.named_children()) | {"FPN": model.backbone.fpn}
    return parts | {f"{name} head": head for name, head in model.roi_heads.named_children()}


def norms_by_part(model: GeneralizedRCNN) -> dict[str, list[nn.Module]]:
    return {name: list(_norms(part)) for name, part in parts_of(model).items()}


def _norms(module: nn.Module) -> Iterator[nn.Module]:
    """A norm is what follows a convolution or a linear layer without a bias."""
    previous = None
    for child in module.children():
        if isinstance(previous, nn.Conv2d | nn.Linear) and previous.bias is None:
            yield child
        else:
            yield from _norms(child)
        previous = child
