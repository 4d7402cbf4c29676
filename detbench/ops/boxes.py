"""Arithmetic on continuous xyxy boxes. B: images."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_LOG_GROWTH = math.log(1000 / 16)


def sides(boxes: Tensor) -> Tensor:
    """Return width and height, [..., 2]."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """Compare [B, M, 4] with [B or 1, N, 4] and return [B, M, N]. Empty boxes overlap nothing."""
    a, b = a[:, :, None], b[:, None]
    width = (a[..., 2].minimum(b[..., 2]) - a[..., 0].maximum(b[..., 0])).clamp(min=0)
    height = (a[..., 3].minimum(b[..., 3]) - a[..., 1].maximum(b[..., 1])).clamp(min=0)
    shared = width * height
    return shared / (area(a) + area(b) - shared).clamp(min=1e-9)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Pick rows per image: [B, N, C] at [B, K] gives [B, K, C]."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))


@dataclass(frozen=True)
class BoxCoder:
    """Describes a box by its shift and log growth from a reference box."""

    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)

    def encode(self, boxes: Tensor, reference: Tensor) -> Tensor:
        """Return [..., 4] deltas, which are finite for the empty boxes in padded slots too."""
        size, unit = sides(boxes).clamp(min=1e-3), sides(reference).clamp(min=1e-3)
        shift = (boxes[..., :2] + size / 2 - reference[..., :2] - unit / 2) / unit
        deltas = torch.cat([shift, (size / unit).log()], -1)
        return torch.stack([deltas[..., i] * w for i, w in enumerate(self.weights)], -1)

    def decode(self, deltas: Tensor, reference: Tensor) -> Tensor:
        deltas = torch.stack([deltas[..., i].float() / w for i, w in enumerate(self.weights)], -1)
        unit = sides(reference)
        centre = reference[..., :2] + unit * (0.5 + deltas[..., :2])
        half = unit * deltas[..., 2:].clamp(max=_MAX_LOG_GROWTH).exp() / 2
        return torch.cat([centre - half, centre + half], -1)
