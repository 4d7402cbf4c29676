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


def paste_mask(
    mask: Tensor, box: Tensor, image_size: tuple[int, int], geometry: Geometry
) -> tuple[Tensor, int, int]:
    """Resample [M, M] probabilities to the image's pixels, within their box only.

    Returns:
        The patch of probabilities, which may be empty, and its top and left in the image.
    """
    cells, corners = len(mask), geometry.corners(box)
    # The mask fades to zero over one more cell on each side.
    centre, half = (corners[:2] + corners[2:]) / 2, sides(corners) / 2 * ((cells + 2) / cells)
    near, far = centre - half, centre + half
    if not geometry.aligned:
        near, far = near.trunc(), far.trunc() + 1

    def along(low: float, high: float, length: int) -> tuple[Tensor, int]:
        first = min(max(int(low), 0), length)
        pixels = torch.arange(first, max(first, min(int(high) + 1, length))) + 0.5
        at = (pixels - low) / max(high - low, 1e-6) * (cells + 2) - 1.5
        return (1 - (at[:, None] - torch.arange(cells)).abs()).clamp(min=0), first

    (x1, y1), (x2, y2) = near.tolist(), far.tolist()
    (rows, top), (columns, left) = along(y1, y2, image_size[0]), along(x1, x2, image_size[1])
    return rows @ mask @ columns.T, top, left
