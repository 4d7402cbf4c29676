"""ROIAlign over all levels of a pyramid.

R: RoIs. C: channels. A pooled RoI has size x size bins, each the mean of ratio x ratio bilinear
samples. Results are [R, C, size, size], channels last, in the features' dtype.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from detbench.structures import Pyramid


@dataclass(frozen=True)
class Pooling:
    scales: tuple[float, ...]  # feature pixels per image pixel, for each level in use
    size: int
    ratio: int  # 0: as many samples as a bin has pixels
    aligned: bool


class RoIs(NamedTuple):
    corners: Tensor  # [R, 4] in image pixels
    images: Tensor  # [R]
    levels: Tensor  # [R]


Request = tuple[RoIs, Pooling]


def roi_align_by_level(pyramid: Pyramid, requests: list[Request]) -> list[Tensor]:
    """Call torchvision's operator once for each request and level."""
    return [_by_level(pyramid, *request) for request in requests]


def _by_level(pyramid: Pyramid, rois: RoIs, pooling: Pooling) -> Tensor:
    rows = torch.cat([rois.images[:, None].float(), rois.corners], 1)
    parts, places = [], []
    for level, scale in enumerate(pooling.scales):
        (here,) = (rois.levels == level).nonzero(as_tuple=True)
        features = pyramid.levels[level].float()
        grid = pooling.size, scale, pooling.ratio, pooling.aligned
        pooled = torchvision.ops.roi_align(features, rows[here], *grid)
        parts.append(pooled.permute(0, 2, 3, 1))
        places.append(here)
    # The last index changes nothing, but shows an exporter that no RoI was lost.
    order = torch.cat(places).argsort()[torch.arange(rows.shape[0], device=rows.device)]
    ordered = torch.cat(parts).index_select(0, order)
    return ordered.permute(0, 3, 1, 2).to(pyramid.pixels.dtype)


def locate(pyramid: Pyramid, rois: RoIs, pooling: Pooling) -> tuple[Tensor, Tensor]:
    """Find each RoI in the pyramid's table of pixels.

    Returns:
        windows: [R, 4] x, y, width and height, in pixels of the RoI's level.
        maps: [R, 3] that level's first row in the flattened table, its height and its width.
    """
    scale = torch.zeros_like(rois.corners[:, 0])
    start = height = width = torch.zeros_like(rois.levels)
    rows = 0
    # Indexing a tensor of constants would need a copy from the host, which no graph can hold.
    for level, level_scale in enumerate(pooling.scales):
        here, (h, w) = rois.levels == level, pyramid.levels[level].shape[2:]
        scale, start = scale.masked_fill(here, level_scale), start.masked_fill(here, rows)
        height, width = height.masked_fill(here, h), width.masked_fill(here, w)
        rows += h * w
    corners = rois.corners * scale[:, None]
    origin, extent = corners[:, :2], corners[:, 2:] - corners[:, :2]
    origin, extent = (origin - 0.5, extent) if pooling.aligned else (origin, extent.clamp(min=1))
    start = start + rois.images * pyramid.pixels.shape[1]
    return torch.cat([origin, extent], 1), torch.stack([start, height, width], 1)


def _taps(windows: Tensor, maps: Tensor, size: int, ratio: int) -> tuple[Tensor, Tensor]:
    """Return the table rows that each bin reads and their weights, both [R * size², 4 ratio²]."""
    steps = (torch.arange(size * ratio, device=windows.device) + 0.5) / (size * ratio)

    def along(origin: Tensor, extent: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        at = origin + steps * extent
        inside = (at >= -1) & (at <= length)
        at = at.nan_to_num().clamp(min=0).minimum(length - 1)
        low = at.long()
        index = torch.stack([low, (low + 1).minimum(length - 1)], -1)
        weight = torch.stack([1 - (at - low), at - low], -1) * inside[..., None] / ratio
        return index.view(-1, size, 2 * ratio), weight.view(-1, size, 2 * ratio)

    x, y, width, height = windows[:, :, None].unbind(1)
    start, map_height, map_width = maps[:, :, None].unbind(1)
    (row, row_weight), (column, weight) = along(y, height, map_height), along(x, width, map_width)
    row = start[..., None] + row * map_width[..., None]
    index = row[:, :, None, :, None] + column[:, None, :, None, :]
    weight = row_weight[:, :, None, :, None] * weight[:, None, :, None, :]
    return index.view(-1, 4 * ratio**2), weight.view(-1, 4 * ratio**2)


def roi_align_forward(
    table: Tensor, windows: list[Tensor], maps: list[Tensor], sizes: list[int], ratios: list[int]
) -> list[Tensor]:
    """Pool a [pixels, C] table to [R, size, size, C] for each request. The kernel's twin."""
    results = []
    exact_table = table.float()
    for own, where, size, ratio in zip(windows, maps, sizes, ratios, strict=True):
        index, weight = _taps(own, where, size, ratio)
        bins = F.embedding_bag(index, exact_table, mode="sum", per_sample_weights=weight)
        results.append(bins.view(len(own), size, size, table.shape[1]).to(table.dtype))
    return results


def roi_align_backward(
    grads: list[Tensor], windows: list[Tensor], maps: list[Tensor], pixels: int, ratios: list[int]
) -> Tensor:
    """Return `pool`'s fp32 gradient for its table. The twin of the backward kernel."""
    parts = []
    for grad, own, where, ratio in zip(grads, windows, maps, ratios, strict=True):
        index, weight = _taps(own, where, grad.shape[1], ratio)
        # The transposed sum: each pixel gathers the bins that read it.
        readers = index.flatten().int().argsort(stable=True)  # int32 sorts twice as fast.
        counts = index.flatten().bincount(minlength=pixels)
        bags = readers // index.shape[1], grad.flatten(0, 2).float(), counts.cumsum(0) - counts
        weight = weight.flatten().index_select(0, readers)
        parts.append(F.embedding_bag(*bags, mode="sum", per_sample_weights=weight))
    return reduce(Tensor.add_, parts)
