"""Decodes a mask's values, and cuts the region of each into its connected pieces."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detbench.data import rle
from detbench.data.images.resize import Size
from detbench.data.limits import MAX_OBJECTS, size_problem
from detbench.data.readers.common import shapes
from detbench.data.readers.common.shapes import Shape
from detbench.errors import InputError, first_line

COLOUR = 1 << 24
"""The value of a colour that is not grey is this plus 0xRRGGBB."""

Palette = tuple[int, ...]  # the value of each index's colour; empty for other masks

_FORMATS = ("PNG", "TIFF", "BMP", "GIF", "PPM", "WEBP", "JPEG")
_MAX_SHARP_VALUES = 8  # A binary mask with more values has been smoothed, or saved as a JPEG.
_DARK = 32
_BRIGHT = 224


class Mask(NamedTuple):
    size: Size
    pieces: dict[int, list[Shape]]  # of each value but 0
    palette: Palette


def read_mask(path: Path) -> Mask:
    values, palette = read_values(path)
    size = (values.shape[0], values.shape[1])
    pieces = {}
    num_pieces = 0
    for value, (left, top, right, bottom) in _extents(values, path).items():
        patch = (values[top:bottom, left:right] == value).view(np.uint8)
        count, components, stats, _ = cv2.connectedComponentsWithStats(patch, connectivity=8)
        num_pieces += count - 1
        _check_count(num_pieces, path)
        pieces[value] = [
            shapes.painted(components[y : y + h, x : x + w] == number, left + x, top + y, size)
            for number, (x, y, w, h, _) in enumerate(stats[1:].tolist(), 1)
        ]
    return Mask(size, pieces, palette)


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR + (red << 16) + (green << 8) + blue


def read_values(path: Path) -> tuple[NDArray[np.int32], Palette]:
    """Return each pixel's palette index, grey level or colour. A transparent pixel gets 0."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if problem := size_problem((image.height, image.width)):
                raise InputError(f"The mask {path} {problem}")
            return _values_of(image)
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"The mask {path} cannot be decoded ({first_line(error)}). Replace or remove it."
        ) from None


def _values_of(image: Image.Image) -> tuple[NDArray[np.int32], Palette]:
    if image.mode == "P":
        colours = np.reshape(image.getpalette() or [], (-1, 3)).tolist()
        palette = tuple(colour_value(*colour) for colour in colours)
        indices = np.asarray(image, np.int32)
        # A palette that was made to fit the picture has black elsewhere than in its first place.
        if 0 not in palette[1:] or palette[0] == 0 or not (indices == palette.index(0)).any():
            return indices, palette
    if len(image.getbands()) == 1 and image.mode != "P":
        values = np.asarray(image, np.int32)
    else:
        red, green, blue, alpha = (np.asarray(x, np.int32) for x in image.convert("RGBA").split())
        is_grey = (red == green) & (green == blue)
        values = np.where(is_grey, red, COLOUR + (red << 16) + (green << 8) + blue)
        values = np.where(alpha < 128, 0, values) if values.any() else alpha * (alpha.min() < 255)
    if image.format == "JPEG" or _is_smoothed(values):
        return (np.asarray(image.convert("L")) >= 128).astype(np.int32) * 255, ()
    return values, ()


def _is_smoothed(values: NDArray[np.int32]) -> bool:
    """Recognise a white shape with soft edges."""
    if not _BRIGHT <= values.max() <= 255 or values.min() < 0:
        return False
    counts = np.bincount(values.ravel())
    is_mostly_white = counts[_BRIGHT:].sum() > counts[_DARK:].sum() / 2
    is_outlined = not counts[_DARK:255].any()  # Small numbers are objects, and 255 is their rim.
    has_many_values = np.count_nonzero(counts) > _MAX_SHARP_VALUES
    return bool(has_many_values and is_mostly_white and not is_outlined)


def _extents(values: NDArray[np.int32], path: Path) -> dict[int, list[int]]:
    """Return the xyxy bounds of each value but 0, in one pass over the pixels."""
    flat = values.T.ravel()
    starts = np.flatnonzero(np.diff(flat, prepend=flat[0] + 1))
    ends = np.append(starts[1:], len(flat))
    order = flat[starts].argsort(stable=True)
    distinct, firsts = np.unique(flat[starts][order], return_index=True)
    _check_count(len(distinct), path)
    extents = {}
    for value, chosen in zip(distinct.tolist(), np.split(order, firsts[1:]), strict=True):
        if value:
            runs = np.diff(np.column_stack([starts[chosen], ends[chosen]]).ravel(), prepend=0)
            extents[value] = rle.extent(runs, height=len(values)).astype(int).tolist()
    return extents


def _check_count(count: int, path: Path) -> None:
    if count > MAX_OBJECTS:
        raise InputError(
            f"The mask {path} has over {MAX_OBJECTS:,} regions, which is the limit. If it is a "
            "photo, name the masks first, as in MASK_DIR::IMAGE_DIR. If it was smoothed, export it "
            "again as a PNG with flat colours."
        )
