"""Converts between an object's bitmap, which covers its window, and a mask of the whole image."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detbench.data.images.resize import Size
from detbench.data.training_set import Example

Mask = NDArray[np.bool_]  # [H, W]
_FULL = 255


def has_mask(example: Example) -> NDArray[np.bool_]:
    left, top, right, bottom = example.mask_windows.T
    return (right > left) & (bottom > top)


def image_mask(example: Example, slot: int) -> Mask:
    """Return an object's pixels. Without a mask, those are all in its box."""
    size: Size = example.pixels.shape[:2]
    if not has_mask(example)[slot]:
        return _stretched(np.ones((1, 1), bool), example.boxes[slot], size)
    return _stretched(example.masks[slot], example.mask_windows[slot], size)


def _stretched(bitmap: NDArray[np.bool_], window: NDArray[Any], size: Size) -> Mask:
    """Sample a bitmap bilinearly, at the centres of the pixels that lie in its window."""
    mask = np.zeros(size, bool)
    corners = np.ceil(window.reshape(2, 2) - 0.5).clip(0, size[::-1]).astype(int)
    (left, top), (right, bottom) = corners.tolist()
    if right <= left or bottom <= top:
        return mask
    cells_per_pixel = len(bitmap) / (window[2:] - window[:2])
    first_cell = (corners[0] + 0.5 - window[:2]) * cells_per_pixel - 0.5
    to_cells = np.column_stack([np.diag(cells_per_pixel), first_cell])
    values = cv2.warpAffine(
        bitmap.astype(np.uint8) * _FULL,
        to_cells,
        (right - left, bottom - top),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    mask[top:bottom, left:right] = values > _FULL // 2
    return mask


def with_image_masks(example: Example, masks: dict[int, Mask]) -> Example:
    """Give the objects in these slots new pixels, and refit their boxes. Empty ones are dropped."""
    boxes = example.boxes.copy()
    bitmaps = example.masks.copy()
    windows = example.mask_windows.copy()
    had_mask = has_mask(example)
    kept = np.ones(len(boxes), bool)
    for slot, mask in masks.items():
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        kept[slot] = width > 0
        boxes[slot] = (left, top, left + width, top + height)
        if kept[slot] and had_mask[slot]:
            patch = mask[top : top + height, left : left + width].astype(np.uint8) * _FULL
            bitmaps[slot] = cv2.resize(patch, bitmaps.shape[1:]) > _FULL // 2
            windows[slot] = boxes[slot]
    return example._replace(boxes=boxes, masks=bitmaps, mask_windows=windows).objects(kept)
