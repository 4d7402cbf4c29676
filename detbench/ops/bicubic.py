"""Bicubic resizing: of images for a ViT, and of heat maps to find their peaks.

R: RoIs. K: keypoints. M: cells along a side of a heat map.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPNESS = -0.75  # the parameter `a` of Keys's kernel, as torch and OpenCV choose it
_REACH = 2  # how many cells the kernel reaches to each side


def resize_bicubic(x: Tensor, height: int, width: int) -> Tensor:
    """Resize [B, C, H, W]. An export gets two matrix products, which onnxruntime runs faster."""
    if not torch.compiler.is_exporting():
        return F.interpolate(x, (height, width), mode="bicubic")
    weights_y = bicubic_weights(x.shape[2], torch.full((), height), height)
    weights_x = bicubic_weights(x.shape[3], torch.full((), width), width)
    return weights_y @ x @ weights_x.mT


def bicubic_weights(cells: int, lengths: Tensor, pixels: int) -> Tensor:
    """Return the [..., pixels, cells] matrices that stretch `cells` values to [...] `lengths`.

    Rows beyond a matrix's own length are not meaningful.
    """
    position = (torch.arange(pixels) + 0.5) * (cells / lengths[..., None]) - 0.5
    distance = (position[..., None] - torch.arange(-_REACH, cells + _REACH)).abs()
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    weights = near * (distance <= 1) + far * ((distance > 1) & (distance < _REACH))
    # The cells beyond each end repeat the cell at that end.
    first = weights[..., : _REACH + 1].sum(-1, keepdim=True)
    last = weights[..., -_REACH - 1 :].sum(-1, keepdim=True)
    return torch.cat([first, weights[..., _REACH + 1 : -_REACH - 1], last], -1)


def heatmap_peaks(heatmaps: Tensor, sizes: Tensor) -> Tensor:
    """Resize [R, K, M, M] heat maps to their RoI's [R, 2] width and height, and find their peaks.

    Returns:
        [R, K]: the index of each peak in its resized, flattened heat map.
    """
    peaks = sizes.new_zeros(heatmaps.shape[:2])
    for roi, (width, height) in enumerate(sizes.tolist()):
        resized = resize_bicubic(heatmaps[roi, None].contiguous(), height, width)
        peaks[roi] = resized[0].flatten(1).argmax(1)
    return peaks
