"""Resizes, turns and flips an image together with its objects."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detbench.data.images.resize import Size, mirrored, resize
from detbench.data.plans import Placement
from detbench.data.training_set import Example
from detbench.ops.geometry import Geometry

# An image's axes.
_VERTICAL = 0
_HORIZONTAL = 1


def place(
    example: Example, placement: Placement, geometry: Geometry, flip_order: list[int]
) -> Example:
    """Resize, then turn, then flip.

    Args:
        flip_order: the index of each keypoint's counterpart in a flipped image.
    """
    if placement.turn:
        example = _resize_example(example, placement.size[::-1], geometry)
        example = _turn_example(example, placement.turn, geometry)
    else:
        example = _resize_example(example, placement.size, geometry)
    if placement.flip_y:
        example = _flip_example(example, _VERTICAL, geometry, flip_order)
    if placement.flip_x:
        example = _flip_example(example, _HORIZONTAL, geometry, flip_order)
    return example


def _resize_example(example: Example, size: Size, geometry: Geometry) -> Example:
    """Resize an example. Its mask bitmaps stay, since they are relative to their windows."""
    old_size = example.pixels.shape[:2]
    scale_y, scale_x = np.divide(size, old_size)
    boxes = geometry.rescale(
        torch.tensor(example.boxes), torch.tensor(old_size), torch.tensor(size)
    )
    return example._replace(
        pixels=resize(example.pixels, size),
        boxes=boxes.numpy(),
        mask_windows=example.mask_windows * np.array([scale_x, scale_y, scale_x, scale_y]),
        keypoints=example.keypoints * np.array([scale_x, scale_y, 1], np.float32),
    )


def _turn_example(example: Example, turn: int, geometry: Geometry) -> Example:
    """Transpose, and then flip. That is two mirrorings, so left and right keypoints stay."""
    transposed = example._replace(
        pixels=np.ascontiguousarray(example.pixels.swapaxes(0, 1)),
        boxes=example.boxes[:, [1, 0, 3, 2]],
        masks=example.masks.swapaxes(1, 2),
        mask_windows=example.mask_windows[:, [1, 0, 3, 2]],
        keypoints=example.keypoints[..., [1, 0, 2]],
    )
    same_order = list(range(example.keypoints.shape[1]))
    return _flip_example(transposed, _VERTICAL if turn > 0 else _HORIZONTAL, geometry, same_order)


def _flip_example(
    example: Example, axis: int, geometry: Geometry, flip_order: list[int]
) -> Example:
    length = example.pixels.shape[axis]
    coordinate = 0 if axis == _HORIZONTAL else 1  # Points are x, y, while images are rows, columns.
    keypoints = example.keypoints[:, flip_order]  # a copy
    keypoints[..., coordinate] = length - geometry.inset - keypoints[..., coordinate]
    return example._replace(
        pixels=mirrored(example.pixels, axis),
        boxes=_flip_boxes(example.boxes, coordinate, length),
        masks=np.flip(example.masks, axis + 1),  # Their first axis counts the objects.
        mask_windows=_flip_boxes(example.mask_windows, coordinate, length),
        keypoints=keypoints,
    )


def _flip_boxes(boxes: NDArray[Any], coordinate: int, length: int) -> NDArray[Any]:
    """Flip xyxy boxes in x (coordinate 0) or y (1), within an image that is `length` across."""
    flipped = boxes.copy()
    flipped[:, coordinate] = length - boxes[:, coordinate + 2]
    flipped[:, coordinate + 2] = length - boxes[:, coordinate]
    return flipped
