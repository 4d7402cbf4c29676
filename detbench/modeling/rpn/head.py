"""The RPN's network: for each anchor, an objectness logit and four box deltas."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import conv, gaussian
from detbench.structures import Pyramid


class RPNHead(nn.Module):
    def __init__(self, channels: int, per_cell: int) -> None:
        super().__init__()
        self.per_cell = per_cell
        self.conv = conv(channels, channels, 3, init=gaussian(0.01))
        self.cls_logits = conv(channels, per_cell, 1, init=gaussian(0.01))
        self.bbox_pred = conv(channels, per_cell * 4, 1, init=gaussian(0.01))

    def forward(self, features: Tensor) -> Tensor:
        """Run on every anchor of one level: [B, C, H, W] gives [B, H * W * per_cell, 5]."""
        hidden = self.conv(features).relu_().permute(0, 2, 3, 1)
        return self._predict(hidden).reshape(len(features), -1, 5)

    def at(self, pyramid: Pyramid, index: Tensor) -> Tensor:
        """Run on the [B, K] anchors at `index` only, and return [B, K, 5].

        The loss reads a few hundred anchors of a few hundred thousand. Computing them again
        gives the same gradients as a dense backward pass, for a fraction of its cost.
        """
        images, pixels, channels = pyramid.pixels.shape
        rows, inside = _neighbourhoods(pyramid, index // self.per_cell)
        rows = rows + torch.arange(images, device=index.device)[:, None, None] * pixels
        patches = pyramid.pixels.flatten(0, 1).index_select(0, rows.flatten())
        patches = patches.view(*rows.shape, channels) * inside[..., None]
        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        outputs = self._predict(F.linear(patches.flatten(2), kernel, self.conv.bias).relu())
        return outputs.gather(2, (index % self.per_cell * 5)[..., None] + _range(5, index))

    def _predict(self, hidden: Tensor) -> Tensor:
        """Apply both 1x1 convolutions as one matrix product: [..., C] to [..., per_cell * 5]."""
        layers, outputs = (self.cls_logits, self.bbox_pred), self.per_cell * 5
        kernels = [x.weight.reshape(self.per_cell, -1, hidden.shape[-1]) for x in layers]
        weight = torch.cat(kernels, 1)
        bias = torch.cat([x.bias.view(self.per_cell, -1) for x in layers if x.bias is not None], 1)
        spare = -outputs % 8  # Tensor cores want a multiple of 8.
        weight = F.pad(weight.flatten(0, 1), (0, 0, 0, spare))
        bias = F.pad(bias.flatten(), (0, spare))
        return F.linear(hidden, weight, bias)[..., :outputs]


def _neighbourhoods(pyramid: Pyramid, pixel: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 3x3 pixels around each of [B, K], and which are on the map; both [B, K, 9]."""
    start = height = width = torch.zeros_like(pixel)
    first = 0
    for level in pyramid.levels:
        here, (h, w) = pixel >= first, level.shape[2:]
        start = start.masked_fill(here, first)
        height, width = height.masked_fill(here, h), width.masked_fill(here, w)
        first += h * w
    pixel, start, height, width = (x[..., None] for x in (pixel, start, height, width))
    row = (pixel - start) // width + _range(9, pixel) // 3 - 1
    column = (pixel - start) % width + _range(9, pixel) % 3 - 1
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return torch.where(inside, start + row * width + column, pixel), inside


def _range(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)
