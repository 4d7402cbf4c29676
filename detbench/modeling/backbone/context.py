"""The global context block of GCNet (Cao et al., 2019)."""

import math

import torch
from torch import Tensor, nn

from detbench.modeling.layers import linear
from detbench.modeling.normalize import padding_mask


class GlobalContext(nn.Module):
    """Pools an image's features by attention, and folds a function of that into every pixel.

    It starts as the identity, so pretrained weights compute what they did. For that, multiplying
    uses twice the sigmoid, where the paper's code uses the sigmoid.
    """

    def __init__(self, channels: int, *, ratio: float, multiply: bool) -> None:
        super().__init__()
        self.multiply, hidden = multiply, max(2, int(channels * ratio))
        self.query = nn.Parameter(torch.randn(channels) * math.sqrt(2 / channels))
        squeeze, widen = linear(channels, hidden), linear(hidden, channels, init=nn.init.zeros_)
        self.transform = nn.Sequential(squeeze, nn.LayerNorm(hidden), nn.ReLU(), widen)

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        """Take [B, C, H, W] features, of which the top left [B, 2] sizes are not padding."""
        pixels, padding = x.flatten(2).mT, padding_mask(sizes, *x.shape[2:]).flatten(1)
        attention = (pixels * self.query).sum(-1).masked_fill(padding, -math.inf).softmax(1)
        context = self.transform((pixels * attention[..., None]).sum(1))[..., None, None]
        return x * (2 * context.sigmoid()) if self.multiply else x + context
