"""Turns images as their EXIF tag says. Like a browser, it ignores an orientation in XMP."""

import struct
from contextlib import suppress

from PIL import ExifTags, Image

from detbench.data.images.resize import Pixels, Size, mirrored, transposed

UPRIGHT = 1
_ORIENTATIONS = range(1, 9)
_SIDES_SWAPPED = (5, 6, 7, 8)
_ROWS_REVERSED = (3, 4, 6, 7)  # before the sides are swapped
_COLUMNS_REVERSED = (2, 3, 7, 8)
_OPPOSITE = {6: 8, 8: 6}  # Every other turn undoes itself.


def orientation_in(exif_block: bytes) -> int:
    """Return an EXIF block's orientation. A malformed block is ignored, as viewers do."""
    exif = Image.Exif()
    with suppress(SyntaxError, ValueError, OSError, struct.error):
        exif.load(exif_block)
        return valid_orientation(exif.get(ExifTags.Base.Orientation))
    return UPRIGHT


def valid_orientation(value: object) -> int:
    return value if isinstance(value, int) and value in _ORIENTATIONS else UPRIGHT


def opposite(orientation: int) -> int:
    return _OPPOSITE.get(orientation, orientation)


def turned_size(size: Size, orientation: int) -> Size:
    height, width = size
    return (width, height) if orientation in _SIDES_SWAPPED else (height, width)


def turn(pixels: Pixels, orientation: int) -> Pixels:
    """Return stored pixels as a viewer shows them."""
    if orientation in _ROWS_REVERSED:
        pixels = mirrored(pixels, 0)
    if orientation in _COLUMNS_REVERSED:
        pixels = mirrored(pixels, 1)
    if orientation in _SIDES_SWAPPED:
        pixels = transposed(pixels)
    return pixels
