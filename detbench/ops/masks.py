"""Masks as small bitmaps, each stretched over a window of the image."""

import torch
from torch import Tensor

from detbench.ops.boxes import sides
from detbench.ops.geometry import Geometry


def crop_masks(bitmaps: Tensor, windows: Tensor, index: Tensor, crops: Tensor, size: int) -> Tensor:
    """Cut training targets out of the objects' bitmaps.

    Args:
        bitmaps: [N, M, M] bool.
        windows: [N, 4] the part of the image that each bitmap covers.
        index: [R] the object for each target.
        crops: [R, 4] the part of the image that each target covers.

    Returns:
        [R, size, size] bool: the object's mask at the centre of each target pixel.
    """
    cells, window = bitmaps.shape[-1], windows[index][:, None]
    steps = (torch.arange(size, device=crops.device)[:, None] + 0.5) / size
    points = crops[:, None, :2] + steps * sides(crops).clamp(min=1)[:, None]
    at = ((points - window[..., :2]) / sides(window).clamp(min=1e-3) * cells).floor()
    inside, at = (at >= 0) & (at < cells), at.clamp(0, cells - 1).long()
    values = bitmaps[index[:, None, None], at[:, :, None, 1], at[:, None, :, 0]]
    return values & inside[:, :, None, 1] & inside[:, None, :, 0]


def paste_windows(boxes: Tensor, cells: int, geometry: Geometry) -> Tensor:
    """Return the [D, 4] windows that masks are stretched over, with a blank cell on each side."""
    corners = geometry.corners(boxes)
    centre, half = (corners[:, :2] + corners[:, 2:]) / 2, sides(corners) / 2 * ((cells + 2) / cells)
    near, far = centre - half, centre + half
    return torch.cat([near, far] if geometry.aligned else [near.trunc(), far.trunc() + 1], 1)


def paste_weights(windows: Tensor, pixels: Tensor, cells: int, *, axis: int) -> Tensor:
    """Return [D, N, cells]: what each cell gives to [D or 1, N] pixels along x (0) or y (1).

    Bilinear resampling is separable, so a pasted mask is `weights_y @ mask @ weights_x.T`.
    """
    low, high = windows[:, axis, None], windows[:, axis + 2, None]
    at = (pixels + 0.5 - low) / (high - low).clamp(min=1e-6) * (cells + 2) - 1.5
    return (1 - (at[..., None] - torch.arange(cells, device=at.device)).abs()).clamp(min=0)
