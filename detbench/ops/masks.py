"""Masks as small bitmaps, each stretched over a window of the image.

A bitmap has M x M cells. R: RoIs. D: detections.
"""

import torch
from torch import Tensor

from detbench.ops.boxes import MIN_SIDE, sides
from detbench.ops.geometry import Geometry

_MIN_WINDOW_SIDE = 1e-6  # keeps the division by an empty window finite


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
    cells = bitmaps.shape[-1]
    window = windows[index][:, None]
    # The two axes are independent, so [R, size, 2] holds the x of columns and the y of rows.
    fractions = (torch.arange(size, device=crops.device)[:, None] + 0.5) / size
    centres = crops[:, None, :2] + fractions * sides(crops).clamp(min=1)[:, None]
    cell = ((centres - window[..., :2]) / sides(window).clamp(min=MIN_SIDE) * cells).floor()
    inside = (cell >= 0) & (cell < cells)
    cell = cell.clamp(0, cells - 1).long()
    values = bitmaps[index[:, None, None], cell[:, :, None, 1], cell[:, None, :, 0]]
    return values & inside[:, :, None, 1] & inside[:, None, :, 0]


def paste_windows(boxes: Tensor, cells: int, geometry: Geometry) -> Tensor:
    """Return the [D, 4] windows that masks are stretched over, with a blank cell on each side."""
    corners = geometry.corners(boxes)
    centre = (corners[:, :2] + corners[:, 2:]) / 2
    half_size = sides(corners) / 2 * ((cells + 2) / cells)
    top_left = centre - half_size
    bottom_right = centre + half_size
    if geometry.aligned:
        return torch.cat([top_left, bottom_right], 1)
    return torch.cat([top_left.trunc(), bottom_right.trunc() + 1], 1)


def paste_weights(windows: Tensor, pixels: Tensor, cells: int, *, axis: int) -> Tensor:
    """Return the bilinear weight of each cell in [D or 1, N] pixels, as [D, N, cells].

    `axis` is 0 for x and 1 for y. Bilinear resampling is separable, so a pasted mask is
    `weights_y @ mask @ weights_x.T`.
    """
    start = windows[:, axis, None]
    end = windows[:, axis + 2, None]
    fraction = (pixels + 0.5 - start) / (end - start).clamp(min=_MIN_WINDOW_SIDE)
    # The centre of cell 0 lies 1.5 cells into the window, behind the blank one.
    position = fraction * (cells + 2) - 1.5
    distance = (position[..., None] - torch.arange(cells, device=position.device)).abs()
    return (1 - distance).clamp(min=0)
