"""ROIAlign over all levels of a pyramid.

R: RoIs. C: channels. A pooled RoI has size x size bins, each the mean of ratio x ratio bilinear
samples. Results are [R, C, size, size], in the features' dtype and layout.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from detbench.runtime.device import laid_out
from detbench.structures import Pyramid


@dataclass(frozen=True)
class Pooling:
    """The settings of ROIAlign for one head."""

    scales: tuple[float, ...]  # feature pixels per image pixel, for each level in use
    size: int  # bins a side
    ratio: int  # the sampling ratio; 0 takes as many samples as a bin has pixels
    aligned: bool  # Pixel centres lie at 0.5.


class RoIs(NamedTuple):
    """Boxes to pool, each with its image and its pyramid level."""

    corners: Tensor  # [R, 4] in image pixels
    images: Tensor  # [R]
    levels: Tensor  # [R]


PoolRequest = tuple[RoIs, Pooling]


def roi_align_by_level(pyramid: Pyramid, requests: list[PoolRequest]) -> list[Tensor]:
    """Call torchvision's operator once for each request and level."""
    return [_pool_by_level(pyramid, rois, pooling) for rois, pooling in requests]


def _pool_by_level(pyramid: Pyramid, rois: RoIs, pooling: Pooling) -> Tensor:
    indexed_boxes = torch.cat([rois.images[:, None].float(), rois.corners], 1)
    pooled_by_level = []
    indices_by_level = []
    for level, scale in enumerate(pooling.scales):
        (indices,) = (rois.levels == level).nonzero(as_tuple=True)
        pooled = torchvision.ops.roi_align(
            pyramid.levels[level].float(),
            indexed_boxes[indices],
            output_size=pooling.size,
            spatial_scale=scale,
            sampling_ratio=pooling.ratio,
            aligned=pooling.aligned,
        )
        pooled_by_level.append(pooled.permute(0, 2, 3, 1))
        indices_by_level.append(indices)
    order = torch.cat(indices_by_level).argsort()
    # This changes nothing, but shows an exporter that no RoI was lost.
    order = order[torch.arange(indexed_boxes.shape[0], device=indexed_boxes.device)]
    ordered = torch.cat(pooled_by_level).index_select(0, order)
    return laid_out(ordered.permute(0, 3, 1, 2)).to(pyramid.pixels.dtype)


def project_rois(pyramid: Pyramid, rois: RoIs, pooling: Pooling) -> tuple[Tensor, Tensor]:
    """Project each RoI onto its feature map, and find that map in the pyramid's table of pixels.

    Returns:
        windows: [R, 4] x, y, width and height, in pixels of the RoI's feature map.
        maps: [R, 3] that map's first row in the flattened table, its height and its width.
    """
    scale = torch.zeros_like(rois.corners[:, 0])
    start = height = width = torch.zeros_like(rois.levels)
    level_start = 0
    # Indexing a tensor of constants would need a copy from the host, which no graph can hold.
    for level, level_scale in enumerate(pooling.scales):
        level_height, level_width = pyramid.levels[level].shape[2:]
        on_level = rois.levels == level
        scale = scale.masked_fill(on_level, level_scale)
        start = start.masked_fill(on_level, level_start)
        height = height.masked_fill(on_level, level_height)
        width = width.masked_fill(on_level, level_width)
        level_start += level_height * level_width
    corners = rois.corners * scale[:, None]
    origin = corners[:, :2]
    extent = corners[:, 2:] - corners[:, :2]
    if pooling.aligned:
        origin = origin - 0.5
    else:
        extent = extent.clamp(min=1)
    start = start + rois.images * pyramid.pixels.shape[1]
    return torch.cat([origin, extent], 1), torch.stack([start, height, width], 1)


def bilinear_taps(windows: Tensor, maps: Tensor, size: int, ratio: int) -> tuple[Tensor, Tensor]:
    """Return the table rows that each bin reads and their weights, both [R * size², 4 ratio²]."""
    fractions = (torch.arange(size * ratio, device=windows.device) + 0.5) / (size * ratio)

    def along_axis(origin: Tensor, extent: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two pixels around each sample and their weights, both [R, size, 2 ratio]."""
        position = origin + fractions * extent
        inside = (position >= -1) & (position <= length)
        position = position.nan_to_num().clamp(min=0).minimum(length - 1)
        low = position.long()
        high = (low + 1).minimum(length - 1)
        high_weight = position - low
        index = torch.stack([low, high], -1)
        weight = torch.stack([1 - high_weight, high_weight], -1) * inside[..., None] / ratio
        return index.view(-1, size, 2 * ratio), weight.view(-1, size, 2 * ratio)

    x, y, width, height = windows[:, :, None].unbind(1)
    map_start, map_height, map_width = maps[:, :, None].unbind(1)
    row, row_weight = along_axis(y, height, map_height)
    column, column_weight = along_axis(x, width, map_width)
    row_start = map_start[..., None] + row * map_width[..., None]
    index = row_start[:, :, None, :, None] + column[:, None, :, None, :]
    weight = row_weight[:, :, None, :, None] * column_weight[:, None, :, None, :]
    taps_per_bin = 4 * ratio**2
    return index.view(-1, taps_per_bin), weight.view(-1, taps_per_bin)


def roi_align_forward(
    table: Tensor, windows: list[Tensor], maps: list[Tensor], sizes: list[int], ratios: list[int]
) -> list[Tensor]:
    """Pool a [pixels, C] table to [R, size, size, C] for each head.

    This is the forward kernel's reference implementation. Each list has one entry per head, and
    `project_rois` gives the windows and maps.
    """
    results = []
    table_fp32 = table.float()
    for head_windows, head_maps, size, ratio in zip(windows, maps, sizes, ratios, strict=True):
        index, weight = bilinear_taps(head_windows, head_maps, size, ratio)
        bins = F.embedding_bag(index, table_fp32, mode="sum", per_sample_weights=weight)
        results.append(bins.view(len(head_windows), size, size, table.shape[1]).to(table.dtype))
    return results


def roi_align_backward(
    grads: list[Tensor], windows: list[Tensor], maps: list[Tensor], pixels: int, ratios: list[int]
) -> Tensor:
    """Return the fp32 gradient of `roi_align_forward` for its table, which has `pixels` rows.

    This is the backward kernel's reference implementation.
    """
    table_grads = []
    for grad, head_windows, head_maps, ratio in zip(grads, windows, maps, ratios, strict=True):
        index, weight = bilinear_taps(head_windows, head_maps, grad.shape[1], ratio)
        # The transposed sum: each pixel gathers the bins that read it.
        taps_by_pixel = index.flatten().int().argsort(stable=True)  # int32 sorts twice as fast.
        tap_counts = index.flatten().bincount(minlength=pixels)
        bin_of_tap = taps_by_pixel // index.shape[1]
        table_grad = F.embedding_bag(
            bin_of_tap,
            grad.flatten(0, 2).float(),
            offsets=tap_counts.cumsum(0) - tap_counts,
            mode="sum",
            per_sample_weights=weight.flatten().index_select(0, taps_by_pixel),
        )
        table_grads.append(table_grad)
    return reduce(Tensor.add_, table_grads)
