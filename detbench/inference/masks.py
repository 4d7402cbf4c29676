"""Turns the head's small masks into RLEs of their images, without making a mask of any size.

An RLE lists where each column of pixels enters and leaves the mask. Bilinear resampling is linear
between the rows of the small mask, so these edges can be solved for. The cost follows the boxes'
widths, not their areas.

D: masks. M: cells along a side of a small mask. N: columns of pixels, over all masks.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from detbench.data import rle
from detbench.ops.geometry import Geometry
from detbench.ops.masks import paste_windows

_COLUMNS_AT_ONCE = 2**18  # A batch of ordinary images needs one pass.


def encode_masks(
    masks: Tensor, boxes: Tensor, sizes: Tensor, geometry: Geometry, threshold: float
) -> list[dict[str, Any]]:
    """Paste [D, M, M] probabilities within their boxes, in images of [D, 2] sizes, and encode them.

    Boxes and sizes are on the host. The masks may be on a GPU, and only their edges leave it.
    """
    windows = paste_windows(boxes, masks.shape[-1], geometry).numpy()
    limits = sizes.flip(1).numpy()
    first = np.floor(windows[:, :2]).clip(0, limits).astype(np.int64)
    end = (np.floor(windows[:, 2:]) + 1).clip(first, limits).astype(np.int64)
    passes = np.cumsum(end[:, 0] - first[:, 0]) // _COLUMNS_AT_ONCE
    starts = np.flatnonzero(np.diff(passes, prepend=-1))
    encoded = []
    for start, stop in zip(starts, [*starts[1:], len(masks)], strict=False):
        own = slice(start, stop)
        owner, x, y = _edges(masks[own], windows[own], first[own], end[own], threshold)
        image_sizes = sizes[own].numpy()
        encoded += rle.compress_edges(owner, x * image_sizes[owner, 0] + y, image_sizes)
    return encoded


def _edges(
    masks: Tensor,
    windows: NDArray[np.float32],
    first: NDArray[np.int64],
    end: NDArray[np.int64],
    threshold: float,
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Return the mask, x and y of each pixel that differs from the one above it, in RLE order.

    Only the pixels from the [D, 2] `first` to before `end` can be set.
    """
    side = masks.shape[-1] + 2  # A window has a blank cell on each side.
    cell_size = np.maximum(windows[:, 2:] - windows[:, :2], 1e-6) / side
    widths = end[:, 0] - first[:, 0]
    owner = np.repeat(np.arange(len(masks)), widths)
    x = np.arange(len(owner)) + np.repeat(first[:, 0] + widths - widths.cumsum(), widths)

    # Each column of pixels lies between two columns of cells.
    across = ((x + 0.5 - windows[owner, 0]) / cell_size[owner, 0] - 0.5).clip(0, side - 1)
    left = np.minimum(across.astype(np.int64), side - 2)
    column, cell, share = _crossings(masks, owner * side + left, across - left, threshold)

    owner = owner[column]
    y = np.ceil((cell + share + 0.5) * cell_size[owner, 1] + windows[owner, 1] - 0.5)
    y = y.clip(first[owner, 1], end[owner, 1]).astype(np.int64)
    return owner, x[column], y


def _crossings(
    masks: Tensor, left: NDArray[np.int64], right_share: NDArray[np.float64], threshold: float
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """Find where each of N columns passes the threshold, on the masks' device.

    Args:
        left: [N] the column of cells to the left, counted over all masks with their blank cells.
        right_share: [N] the weight of the next column of cells.

    Returns:
        For each crossing: its column, the cell above it, and its share of the way to the next.
    """
    index = torch.from_numpy(left).to(masks.device, non_blocking=True)
    weight = torch.from_numpy(right_share).float().to(masks.device, non_blocking=True)
    cell_columns = F.pad(masks.nan_to_num().mT, (1, 1, 1, 1)).flatten(0, 1)
    side = cell_columns.shape[1]
    values = cell_columns.index_select(0, index)
    values = values.lerp_(cell_columns.index_select(0, index + 1), weight[:, None]).flatten()
    # Every column starts and ends in a blank cell, so they can be searched as one.
    inside = values > threshold
    (place,) = (inside[1:] ^ inside[:-1]).nonzero(as_tuple=True)
    above = values.index_select(0, place)
    below = values.index_select(0, place + 1)
    share = ((threshold - above) / (below - above)).clamp(0, 1)
    places, shares = torch.stack([place.double(), share.double()]).cpu().numpy()
    column, cell = np.divmod(places.astype(np.int64), side)
    return column, cell, shares
