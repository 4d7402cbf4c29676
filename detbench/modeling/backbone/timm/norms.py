"""Replaces the batch norms of a timm model by those that `NORM_FUNC` names."""

from typing import Any

from torch import Tensor, nn

from detbench.norms.kinds import has_statistics
from detbench.norms.registry import NormFactory


class NormAct(nn.Module):
    """A norm and the activation after it, which timm's `BatchNormAct2d` holds within itself."""

    def __init__(self, norm: nn.Module, act: nn.Module, *, original_eps: float) -> None:
        super().__init__()
        self.norm = norm
        self.act = act
        self.original_eps = original_eps  # Pretrained weights need it, and their file lacks it.

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(x))


def replace_batch_norms(model: nn.Module, make_norm: NormFactory) -> None:
    for name, old in list(model.named_modules()):
        if not isinstance(old, nn.BatchNorm2d):
            continue
        norm: Any = make_norm(old.num_features)
        if has_statistics(norm) and hasattr(norm, "eps"):
            norm.eps = old.eps
        act = getattr(old, "act", nn.Identity())
        model.set_submodule(name, NormAct(norm, act, original_eps=old.eps))
