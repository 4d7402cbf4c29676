"""Decoding and resizing: OpenCV decodes, and Pillow's bilinear filter resizes."""

import os
import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from detbench.data.images.resize import (
    Pixels,
    Size,
)
from detbench.data.limits import MAX_PIXELS, size_problem
from detbench.errors import InputError, first_line

_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_FIX = "Replace it, or remove its record."

# Once OpenCV's thread pool has run, a forked loader worker can hang in it.
cv2.setNumThreads(0)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # See `limits`.


def read_image(path: Path, annotated: Size | None = None, notes: list[str] | None = None) -> Pixels:
    """Decode to 8-bit RGB, and add to `notes` what that took.

    An image is turned as a viewer shows it, unless only the stored pixels have the annotated size.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}. Restore it.") from None
    notes = [] if notes is None else notes
    pixels = _decode(path, data, 0, notes)
    if annotated not in (None, pixels.shape[:2]):
        pixels = _decode(path, data, cv2.IMREAD_IGNORE_ORIENTATION, notes)
        _check_size(path, annotated, pixels.shape[:2])
    return pixels


def _decode(path: Path, data: bytes, flags: int, notes: list[str]) -> Pixels:
    flags |= cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags) if data else None
    if pixels is None and data.startswith(b"\xff\xd8"):
        # OpenCV gives up on a JPEG that lacks its end marker, though the rest may be whole.
        pixels = cv2.imdecode(np.frombuffer(data + _ENDINGS["JPEG"], np.uint8), flags)
        notes.append("a JPEG is truncated; what it lacks is grey")
    if pixels is None:
        raise InputError(
            f"{path} cannot be decoded as an image: it is cut short or damaged. {_FIX}"
        )
    return np.asarray(cv2.cvtColor(to_8_bits(pixels, str(path), notes), cv2.COLOR_BGR2RGB))


def to_8_bits(pixels: NDArray[Any], name: str, notes: list[str]) -> Pixels:
    if pixels.dtype == np.uint16:
        bits = next(x for x in (8, 12, 16) if pixels.max() < 2**x)
        notes.append(f"a 16-bit image uses {bits} bits; its values are divided by {2**bits // 256}")
        return (pixels // (2**bits // 256)).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise InputError(f"{name} has {pixels.dtype} pixels. Convert it to 8 or 16 unsigned bits.")
    return pixels


def examine_image(path: Path, annotated: Size | None, *, decode: bool) -> tuple[Size, list[str]]:
    """Return the size that `read_image` gives, and what is unusual. Raise if it would fail.

    Unless `decode`, a file that looks ordinary and whole is judged by its header.
    """
    try:
        with Image.open(path) as image, path.open("rb") as file:
            stored, ending = (image.height, image.width), _ENDINGS.get(image.format or "", b"")
            # Pillow would decode a whole PNG in search of a tag. Decoders always turn a TIFF.
            tagged = "exif" in image.info if image.format == "PNG" else image.format != "TIFF"
            tags = image.getexif() if tagged else {}
            notes = ["an image's transparency is dropped"] * image.has_transparency_data
            file.seek(-len(ending), os.SEEK_END)
            deep = image.mode.startswith(("I", "F")) or ";16" in str(image.tile)
            decode = decode or deep or file.read() != ending
    except Image.DecompressionBombError:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels. Shrink it.") from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or first_line(error).partition(" '")[0]
        raise InputError(f"{path} cannot be read as an image ({cause}). {_FIX}") from None
    if problem := size_problem(stored):
        raise InputError(f"{path} {problem}")
    orientation = tags.get(ExifTags.Base.Orientation)
    shown = stored[::-1] if orientation in (5, 6, 7, 8) else stored
    size = annotated or shown
    if size != shown:
        _check_size(path, size, stored)
        notes.append("an image's EXIF rotation is ignored, since it was labelled as stored")
    elif orientation in range(2, 9):
        unsure = " (its size cannot confirm that it was labelled so)" * (shown == stored)
        notes.append(f"an image is turned by its EXIF tag{unsure}")
    if decode:
        size = read_image(path, annotated, notes).shape[:2]
    return size, list(dict.fromkeys(notes))


def _check_size(path: Path, annotated: Size | None, found: tuple[int, ...]) -> None:
    if annotated and annotated != found:
        raise InputError(
            f"{path} is {found[1]}x{found[0]}, but annotated as {annotated[1]}x{annotated[0]}. "
            "Use the image that was labelled, or correct its record."
        )
