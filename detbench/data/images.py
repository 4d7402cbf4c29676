"""Decoding and resizing: OpenCV decodes, and Pillow's bilinear filter resizes."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from detbench.errors import InputError, first_line

Pixels = NDArray[np.uint8]  # [H, W, 3] RGB
Size = tuple[int, int]  # height, width

# Once OpenCV's thread pool has run, a forked loader worker can hang in it.
cv2.setNumThreads(0)


def read_image(path: Path, annotated_size: Size | None = None) -> Pixels:
    """Decode to 8-bit RGB.

    An annotated image is taken as stored, unless only its EXIF rotation gives the annotated size.
    Any other is turned as a viewer would show it.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}. Restore it.") from None
    if annotated_size is None:
        return _decode(path, data, 0)
    pixels = _decode(path, data, cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels.shape[:2] != annotated_size:
        pixels = _decode(path, data, 0)
    if pixels.shape[:2] != annotated_size:
        raise InputError(wrong_size(path, pixels.shape[:2], annotated_size))
    return pixels


def _decode(path: Path, data: bytes, flags: int) -> Pixels:
    # OpenCV gives up on a JPEG that lacks its end marker, though the rest may be whole.
    for attempt in (data, data + b"\xff\xd9") if data else ():
        pixels = cv2.imdecode(np.frombuffer(attempt, np.uint8), cv2.IMREAD_COLOR | flags)
        if pixels is not None:
            return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB).astype(np.uint8, copy=False)
    raise InputError(f"{path} cannot be decoded as an image. Replace it, or remove its record.")


def header_sizes(path: Path) -> list[Size]:
    """Return the stored size and, if EXIF turns the image on its side, the turned one."""
    try:
        with Image.open(path) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return [(image.height, image.width)] + [(image.width, image.height)] * turned
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as an image ({first_line(error)}). Replace it, or remove its "
            "record."
        ) from None


def wrong_size(path: Path, found: tuple[int, ...], annotated: Size) -> str:
    return (
        f"{path} is {found[1]}x{found[0]}, but annotated as {annotated[1]}x{annotated[0]}. "
        "Use the image that was labelled, or correct its record."
    )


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


def stack(images: list[Pixels], canvas: Size) -> Pixels:
    """Put images in the top left of a [B, H, W, 3] array."""
    batch = np.zeros((len(images), *canvas, 3), np.uint8)
    for slot, image in zip(batch, images, strict=True):
        slot[: image.shape[0], : image.shape[1]] = image
    return batch
