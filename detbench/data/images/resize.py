"""Resizes, flips and pads images. Pillow's bilinear filter does all resizing."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]  # [H, W, 3] RGB

Size = tuple[int, int]  # height, width

# Once OpenCV's thread pool has run, a forked loader worker can hang in it.
cv2.setNumThreads(0)


def resized_size(size: Size, short_side: int, max_long_side: int, tile_size: int = 0) -> Size:
    """Scale the short side to `short_side`, or less where the long side would pass its limit.

    With a `tile_size`, scale by the factor of a whole tile, so that objects in a smaller one keep
    the size that they have in the others.
    """
    if tile_size:
        scale = min(short_side, max_long_side) / tile_size
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    old_short, old_long = sorted(size)
    new_short = short_side
    if old_long / old_short * short_side > max_long_side:
        new_short = round(max_long_side * old_short / old_long)
    if new_short == 0:  # so thin an image that it would vanish
        new_short = 1
        new_long = max_long_side
    else:
        new_long = int(new_short * old_long / old_short)
    height, width = size
    return (new_short, new_long) if height <= width else (new_long, new_short)


def padded_size(size: Size, multiple: int) -> Size:
    """Round both sides up to a multiple. A multiple of 0 leaves them as they are."""
    multiple = max(multiple, 1)
    height, width = size
    return math.ceil(height / multiple) * multiple, math.ceil(width / multiple) * multiple


def resize(pixels: Pixels, size: Size) -> Pixels:
    if pixels.shape[:2] == size:
        return pixels
    height, width = size
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


def mirrored(pixels: Pixels, axis: int) -> Pixels:
    """Flip an image upside down (axis 0) or left to right (axis 1)."""
    return np.asarray(cv2.flip(pixels, axis), np.uint8)  # NumPy would copy three bytes at a time.


def transposed(pixels: Pixels) -> Pixels:
    """Swap an image's rows and columns."""
    return np.asarray(cv2.transpose(pixels), np.uint8)


def stack(images: list[Pixels], canvas: Size) -> Pixels:
    """Put images in the top left of a [B, H, W, 3] array of zeros."""
    batch = np.zeros((len(images), *canvas, 3), np.uint8)
    for padded, image in zip(batch, images, strict=True):
        height, width = image.shape[:2]
        padded[:height, :width] = image
    return batch
