"""Resizes, flips and pads images. Pillow's bilinear filter does all resizing."""

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]  # [H, W, 3] RGB

Size = tuple[int, int]  # height, width


def resized_size(size: Size, short: int, longest: int) -> Size:
    """Scale the short side to `short`, or less where the long side would pass `longest`."""
    low, high = sorted(size)
    if high / low * short > longest:
        short = round(longest * low / high)
    short, long = (short, int(short * high / low)) if short else (1, longest)
    return (short, long) if size[0] <= size[1] else (long, short)


def padded_size(size: Size, multiple: int) -> Size:
    height, width = (side + -side % max(multiple, 1) for side in size)
    return height, width


def resize(pixels: Pixels, size: Size) -> Pixels:
    if pixels.shape[:2] == size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))


def mirrored(pixels: Pixels, axis: int) -> Pixels:
    return np.asarray(cv2.flip(pixels, axis), np.uint8)  # numpy would copy three bytes at a time.


def stack(images: list[Pixels], canvas: Size) -> Pixels:
    """Put images in the top left of a [B, H, W, 3] array."""
    batch = np.zeros((len(images), *canvas, 3), np.uint8)
    for slot, image in zip(batch, images, strict=True):
        slot[: image.shape[0], : image.shape[1]] = image
    return batch
