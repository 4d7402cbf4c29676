"""Arithmetic on continuous xyxy boxes. B: images."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Floors that keep a division finite for the empty boxes in padded slots.
MIN_SIDE = 1e-3
MIN_UNION = 1e-9
# Caps a predicted log scale, so that `exp` cannot overflow. The value is Detectron's.
_MAX_LOG_SCALE = math.log(1000 / 16)


def sides(boxes: Tensor) -> Tensor:
    """Return the width and height of [..., 4] boxes, as [..., 2]."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def grown(boxes: Tensor, factor: float) -> Tensor:
    """Scale [..., 4] boxes about their centres."""
    half_sides = sides(boxes) * (factor / 2)
    return torch.cat([centres(boxes) - half_sides, centres(boxes) + half_sides], -1)


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """Compare [B, M, 4] with [B or 1, N, 4] and return [B, M, N]. Empty boxes overlap nothing."""
    return paired_iou(a[:, :, None], b[:, None])


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """Compare each of [..., 4] boxes with its counterpart. The two broadcast."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / union


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return `paired_iou`, less the empty share of the box around both (Rezatofighi et al.)."""
    intersection, union = _intersection_and_union(a, b)
    hull_sides = a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])
    hull = (hull_sides[..., 0] * hull_sides[..., 1]).clamp(min=MIN_UNION)
    return intersection / union - (hull - union) / hull


def _intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    width = (a[..., 2].minimum(b[..., 2]) - a[..., 0].maximum(b[..., 0])).clamp(min=0)
    height = (a[..., 3].minimum(b[..., 3]) - a[..., 1].maximum(b[..., 1])).clamp(min=0)
    intersection = width * height
    union = area(a) + area(b) - intersection
    return intersection, union.clamp(min=MIN_UNION)


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Pick rows in each image: [B, N, C] at [B, K] gives [B, K, C]."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))


@dataclass(frozen=True)
class BoxCoder:
    """Converts between boxes and their deltas (dx, dy, dw, dh) from reference boxes.

    The weights are applied one by one. A tensor of them would need a copy from the host, which a
    CUDA graph cannot hold.
    """

    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)

    def encode(self, boxes: Tensor, reference: Tensor) -> Tensor:
        """Return [..., 4] deltas, which are finite for the empty boxes in padded slots too."""
        size = sides(boxes).clamp(min=MIN_SIDE)
        reference_size = sides(reference).clamp(min=MIN_SIDE)
        centre_shift = boxes[..., :2] + size / 2 - reference[..., :2] - reference_size / 2
        deltas = torch.cat([centre_shift / reference_size, (size / reference_size).log()], -1)
        weighted = [deltas[..., i] * weight for i, weight in enumerate(self.weights)]
        return torch.stack(weighted, -1)

    def decode(self, deltas: Tensor, reference: Tensor) -> Tensor:
        """Apply [..., 4] deltas to their reference boxes, in fp32."""
        unweighted = [deltas[..., i].float() / weight for i, weight in enumerate(self.weights)]
        deltas = torch.stack(unweighted, -1)
        reference_size = sides(reference)
        centre = reference[..., :2] + reference_size * (0.5 + deltas[..., :2])
        half_size = reference_size * deltas[..., 2:].clamp(max=_MAX_LOG_SCALE).exp() / 2
        return torch.cat([centre - half_size, centre + half_size], -1)
