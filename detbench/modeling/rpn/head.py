"""The RPN's network: for each anchor, an objectness logit and four box deltas."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import conv, gaussian
from detbench.structures import Pyramid

_OUTPUTS_PER_ANCHOR = 5  # the logit, then the deltas
_TENSOR_CORE_MULTIPLE = 8  # Tensor cores want matrix sides that divide by this.


class RPNHead(nn.Module):
    """One or more 3x3 convolutions and two 1x1 output layers, which all levels share."""

    def __init__(self, channels: int, anchors_per_cell: int, num_convs: int = 1) -> None:
        super().__init__()
        self.anchors_per_cell = anchors_per_cell
        self.conv = conv(channels, channels, 3, init=gaussian(0.01))
        self.cls_logits = conv(channels, anchors_per_cell, 1, init=gaussian(0.01))
        self.bbox_pred = conv(channels, anchors_per_cell * 4, 1, init=gaussian(0.01))
        self.later_convs = nn.ModuleList(
            conv(channels, channels, 3, init=gaussian(0.01)) for _ in range(num_convs - 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Run on every anchor of one level: [B, C, H, W] gives [B, anchors, 5]."""
        hidden = features
        for layer in (self.conv, *self.later_convs):
            hidden = layer(hidden).relu_()
        return self._predict(hidden.permute(0, 2, 3, 1)).reshape(
            len(features), -1, _OUTPUTS_PER_ANCHOR
        )

    def at(self, pyramid: Pyramid, index: Tensor) -> Tensor:
        """Run on the [B, K] anchors at `index` only, and return [B, K, 5].

        The loss reads a few hundred anchors of a few hundred thousand. Computing them again
        gives the same gradients as a dense backward pass, for a fraction of its cost.
        """
        layers = [self.conv, *self.later_convs]
        cell_outputs = self._predict(_run_at(layers, pyramid, index // self.anchors_per_cell))
        first_column = index % self.anchors_per_cell * _OUTPUTS_PER_ANCHOR
        columns = first_column[..., None] + torch.arange(_OUTPUTS_PER_ANCHOR, device=index.device)
        return cell_outputs.gather(2, columns)

    def _predict(self, hidden: Tensor) -> Tensor:
        """Apply both 1x1 convolutions as one matrix product: [..., C] to [..., anchors * 5]."""
        anchors = self.anchors_per_cell
        logit_weight = self.cls_logits.weight.reshape(anchors, -1, hidden.shape[-1])
        delta_weight = self.bbox_pred.weight.reshape(anchors, -1, hidden.shape[-1])
        weight = torch.cat([logit_weight, delta_weight], 1)
        assert self.cls_logits.bias is not None and self.bbox_pred.bias is not None
        logit_bias = self.cls_logits.bias.view(anchors, -1)
        delta_bias = self.bbox_pred.bias.view(anchors, -1)
        bias = torch.cat([logit_bias, delta_bias], 1)

        num_outputs = anchors * _OUTPUTS_PER_ANCHOR
        padding = -num_outputs % _TENSOR_CORE_MULTIPLE
        weight = F.pad(weight.flatten(0, 1), (0, 0, 0, padding))
        bias = F.pad(bias.flatten(), (0, padding))
        return F.linear(hidden, weight, bias)[..., :num_outputs]


def _run_at(layers: list[Any], pyramid: Pyramid, pixel: Tensor) -> Tensor:
    """Return the [B, K, C] output of 3x3 convolutions with ReLUs, at [B, K] pixels."""
    *earlier, last = layers
    neighbours, inside = _neighbourhoods(pyramid, pixel)
    if earlier:
        inputs = _run_at(earlier, pyramid, neighbours.flatten(1))
    else:
        num_images, pixels_per_image, _ = pyramid.pixels.shape
        starts = torch.arange(num_images, device=pixel.device)[:, None, None] * pixels_per_image
        inputs = pyramid.pixels.flatten(0, 1).index_select(0, (neighbours + starts).flatten())
    patches = inputs.view(*neighbours.shape, last.in_channels) * inside[..., None]
    kernel = last.weight.permute(0, 2, 3, 1).flatten(1)
    return F.linear(patches.flatten(2), kernel, last.bias).relu()


def _neighbourhoods(pyramid: Pyramid, pixel: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 3x3 pixels around each of [B, K], and which are on the map; both [B, K, 9]."""
    pixel = pixel[..., None]
    start, height, width = _levels_of(pyramid, pixel)
    tap = torch.arange(9, device=pixel.device)
    row = (pixel - start) // width + tap // 3 - 1
    column = (pixel - start) % width + tap % 3 - 1
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return torch.where(inside, start + row * width + column, pixel), inside


def _levels_of(pyramid: Pyramid, pixel: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first pixel, the height and the width of the level that holds each pixel."""
    start = height = width = torch.zeros_like(pixel)
    level_start = 0
    for level in pyramid.levels:
        level_height, level_width = level.shape[2:]
        reached = pixel >= level_start  # Later levels overwrite this for their own pixels.
        start = start.masked_fill(reached, level_start)
        height = height.masked_fill(reached, level_height)
        width = width.masked_fill(reached, level_width)
        level_start += level_height * level_width
    return start, height, width
