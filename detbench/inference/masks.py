"""Turns the head's small masks into RLEs of their images, without making a full-size mask."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detbench.data import rle
from detbench.ops.geometry import Geometry
from detbench.ops.masks import paste_weights, paste_windows

_PIXELS_AT_ONCE = 2**22


def encode_masks(
    masks: Tensor, boxes: Tensor, sizes: Tensor, geometry: Geometry, threshold: float
) -> list[dict[str, Any]]:
    """Paste [D, M, M] probabilities within their boxes, in images of [D, 2] sizes, and encode them.

    Masks of like size are pasted together on the device, and only their edges leave it.
    """
    windows, limits = paste_windows(boxes, masks.shape[-1], geometry), sizes.flip(1)
    first = windows[:, :2].floor().long().clamp(min=0).minimum(limits)
    end = (windows[:, 2:].floor().long() + 1).minimum(limits).maximum(first)
    spans, image_sizes = (end - first).tolist(), sizes.tolist()
    alike = defaultdict(list)
    for index, (width, height) in enumerate(spans):
        alike[width.bit_length(), height.bit_length()].append(index)
    encoded = {}
    for members in alike.values():
        width, height = np.max([spans[i] for i in members], 0).tolist()
        step = max(1, _PIXELS_AT_ONCE // max(width * height, 1))
        for group in (members[i : i + step] for i in range(0, len(members), step)):
            own = torch.tensor(group, device=masks.device)
            weights = []
            for axis, length in enumerate((width, height)):
                # One blank pixel more on each side closes every run.
                pixels = first[own, axis, None] + torch.arange(-1, length + 1, device=masks.device)
                inside = (pixels >= first[own, axis, None]) & (pixels < end[own, axis, None])
                along = paste_weights(windows[own], pixels, masks.shape[-1], axis=axis)
                weights.append(along * inside[..., None])
            columns = weights[0][:, 1:-1] @ masks[own].mT @ weights[1].mT > threshold
            mask, x, y = (columns[..., 1:] ^ columns[..., :-1]).nonzero(as_tuple=True)
            edges = (x + first[own[mask], 0]) * sizes[own[mask], 0] + y + first[own[mask], 1]
            ends = mask.bincount(minlength=len(group)).cumsum(0).tolist()
            for index, part in zip(group, np.split(edges.cpu().numpy(), ends), strict=False):
                size = tuple(image_sizes[index])
                encoded[index] = rle.compress(rle.runs_between(part, size), size)
    return [encoded[index] for index in range(len(masks))]
