"""Winograd's algorithm in an exported graph, as `ops.winograd` has it for torch.

onnxruntime computes each convolution by the direct method, which takes twice as long for wide 3x3s.

B: images or RoIs. T: their tiles. C, K: input and output channels.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.inference.export.onnx_loops import convolve_tiles
from detbench.modeling.detector import GeneralizedRCNN
from detbench.modeling.layers import Conv2d
from detbench.ops import winograd
from detbench.ops.convolution import is_plain_3x3

_MIN_CHANNELS = 256  # With 128, the transforms cost what the products save.
_TILE = 4  # output pixels along a side of a tile
_POINTS = _TILE + 2  # and the input pixels that it reads


class WinogradConv(nn.Module):
    """Stands for a 3x3 convolution of stride 1. It can be exported, and cannot be run in torch."""

    def __init__(self, layer: Conv2d) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = torch.zeros(layer.out_channels) if layer.bias is None else layer.bias
        self.input_matrix, self.output_matrix = winograd.dense_transforms()

    def forward(self, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        image = torch.arange(images)[:, None, None]
        row = torch.arange(height)[:, None]
        column = torch.arange(width)
        tile_tops = torch.arange(0, height, _TILE)[:, None]
        tile_lefts = torch.arange(0, width, _TILE)

        # The last tile may start at the last pixel, so that end gets more padding.
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, _TILE, 1, _TILE))
        _, padded_height, padded_width, _ = padded.shape
        tile_starts = (image * padded_height + tile_tops) * padded_width + tile_lefts
        point = torch.arange(_POINTS)
        offsets = point[:, None] * padded_width + point
        tiles = tile_starts.reshape(-1, 1) + offsets.flatten()

        tile = (image * tile_tops.shape[0] + row // _TILE) * tile_lefts.shape[0] + column // _TILE
        places = (tile * _TILE + row % _TILE) * _TILE + column % _TILE
        # The runtime transforms the kernel as it loads. Stored, it would be 4x larger.
        kernel = winograd.transform_kernel(self.weight, torch.float32)
        matrices = self.input_matrix, kernel, self.output_matrix
        y = convolve_tiles(padded.reshape(-1, channels), tiles, places, matrices, self.bias)
        return y.permute(0, 3, 1, 2)


def with_winograd(model: GeneralizedRCNN) -> GeneralizedRCNN:
    """Return a copy whose wide 3x3 convolutions are `WinogradConv`s.

    The body keeps its own. Its wide layers have few pixels, and it gains more from staying in the
    runtime's own memory layout.
    """
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, Conv2d) or name.startswith("backbone.body."):
            continue
        is_wide = min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
        if is_wide and is_plain_3x3(layer.weight, layer.options):
            model.set_submodule(name, WinogradConv(layer))
    return model
