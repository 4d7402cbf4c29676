"""Batch norm whose statistics and affine terms never change."""

from typing import Any

import torch
from torch import Tensor, nn

from detbench.norms.layout import check_channels, per_channel


class FrozenBatchNorm(nn.Module):
    """Computes what batch norm computes in eval mode, from four buffers."""

    # Saved in a state dict's metadata. It tells ours from maskrcnn-benchmark's, which has the
    # same keys but adds no epsilon.
    _version = 3

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.register_buffer("weight", torch.ones(num_features))
        self.register_buffer("bias", torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        # With this variance, a new layer is the identity.
        self.register_buffer("running_var", torch.full((num_features,), 1 - eps))

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        check_channels(x, self.num_features)
        scale, shift = scale_and_shift(self)
        return torch.addcmul(per_channel(shift, x), x, per_channel(scale, x)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Accept a live batch norm's state too, by dropping its count of batches."""
        state_dict.pop(prefix + "num_batches_tracked", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    """Return what a batch norm with fixed statistics multiplies by, and what it then adds."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale
