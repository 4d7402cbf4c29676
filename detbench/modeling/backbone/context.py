"""The global context block of GCNet (Cao et al., 2019)."""

import math

import torch
from torch import Tensor, nn

from detbench.modeling.layers import linear
from detbench.modeling.normalize import padding_mask


class GlobalContext(nn.Module):
    """Pools an image's features by attention, transforms them, and fuses them into every pixel.

    It starts as the identity, so pretrained weights compute what they did. For that, multiplying
    uses twice the sigmoid, where the paper's code uses the sigmoid.
    """

    def __init__(self, channels: int, *, ratio: float, multiply: bool) -> None:
        """The bottleneck has `ratio` of the channels. The context is added, unless `multiply`."""
        super().__init__()
        self.multiply = multiply
        hidden_channels = max(2, int(channels * ratio))
        self.query = nn.Parameter(torch.randn(channels) * math.sqrt(2 / channels))
        self.transform = nn.Sequential(
            linear(channels, hidden_channels),
            nn.LayerNorm(hidden_channels),
            nn.ReLU(),
            linear(hidden_channels, channels, init=nn.init.zeros_),
        )

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        """Take [B, C, H, W] features, whose sizes without padding are [B, 2]."""
        pixels = x.flatten(2).mT
        padding = padding_mask(sizes, height=x.shape[2], width=x.shape[3]).flatten(1)
        logits = (pixels * self.query).sum(-1)
        attention = logits.masked_fill(padding, -math.inf).softmax(1)
        pooled = (pixels * attention[..., None]).sum(1)
        context = self.transform(pooled)[..., None, None]
        if self.multiply:
            return x * (2 * context.sigmoid())
        return x + context
