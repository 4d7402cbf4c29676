"""Decodes image files with OpenCV, and examines their headers with Pillow."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from detbench.data.images.resize import Pixels, Size
from detbench.data.limits import MAX_PIXELS, size_problem
from detbench.errors import InputError, first_line

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_END_MARKERS = {"JPEG": _JPEG_END, "MPO": _JPEG_END, "PNG": b"IEND\xaeB`\x82"}

# Values of the EXIF orientation tag. 1 means upright.
_TURNED_OR_FLIPPED = range(2, 9)
_SIDES_SWAPPED = (5, 6, 7, 8)

_FIX = "Replace it, or remove its record."

# Once OpenCV's thread pool has run, a forked loader worker can hang in it.
cv2.setNumThreads(0)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # See `limits`.


def read_image(path: Path, annotated: Size | None = None, notes: list[str] | None = None) -> Pixels:
    """Decode an image to 8-bit RGB.

    It is turned by its EXIF tag, as a viewer shows it, unless only the stored pixels have the
    annotated size.

    Args:
        annotated: the size that the image must have, if known.
        notes: a list to which each repair or conversion adds a remark.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}. Restore it.") from None
    if notes is None:
        notes = []
    pixels = _decode(path, content, notes, ignore_orientation=False)
    if annotated is not None and annotated != pixels.shape[:2]:
        pixels = _decode(path, content, notes, ignore_orientation=True)
        _check_size(path, annotated, pixels.shape[:2])
    return pixels


def _decode(path: Path, content: bytes, notes: list[str], *, ignore_orientation: bool) -> Pixels:
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    if ignore_orientation:
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    bgr = cv2.imdecode(np.frombuffer(content, np.uint8), flags) if content else None
    if bgr is None and content.startswith(_JPEG_START):
        # OpenCV gives up on a JPEG that lacks its end marker, though the rest may be whole.
        bgr = cv2.imdecode(np.frombuffer(content + _JPEG_END, np.uint8), flags)
        notes.append("a JPEG is truncated; what it lacks is grey")
    if bgr is None:
        raise InputError(
            f"{path} cannot be decoded as an image: it is cut short or damaged. {_FIX}"
        )
    bgr = to_8_bits(bgr, str(path), notes)
    return np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))


def to_8_bits(pixels: NDArray[Any], name: str, notes: list[str]) -> Pixels:
    """Scale 16-bit pixels down from the 8, 12 or 16 bits that they use. Refuse other types."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype != np.uint16:
        raise InputError(f"{name} has {pixels.dtype} pixels. Convert it to 8 or 16 unsigned bits.")
    brightest = pixels.max()
    used_bits = next(bits for bits in (8, 12, 16) if brightest < 2**bits)
    divisor = 2 ** (used_bits - 8)
    notes.append(f"a 16-bit image uses {used_bits} bits; its values are divided by {divisor}")
    return (pixels // divisor).astype(np.uint8)


class _Header(NamedTuple):
    """What an image file tells without being decoded."""

    stored_size: Size  # before any turn by the EXIF tag
    exif: Mapping[int, Any]
    has_transparency: bool
    has_over_8_bits: bool
    is_truncated: bool


def examine_image(path: Path, annotated: Size | None, *, decode: bool) -> tuple[Size, list[str]]:
    """Return the size that `read_image` gives, and what is unusual. Raise if it would fail.

    Unless `decode`, a file that looks ordinary and whole is judged by its header.
    """
    header = _read_header(path)
    if problem := size_problem(header.stored_size):
        raise InputError(f"{path} {problem}")
    notes = []
    if header.has_transparency:
        notes.append("an image's transparency is dropped")

    orientation = header.exif.get(ExifTags.Base.Orientation)
    shown_size = header.stored_size[::-1] if orientation in _SIDES_SWAPPED else header.stored_size
    size = annotated or shown_size
    if size != shown_size:
        _check_size(path, size, header.stored_size)
        notes.append("an image's EXIF rotation is ignored, since it was labelled as stored")
    elif orientation in _TURNED_OR_FLIPPED:
        note = "an image is turned by its EXIF tag"
        if shown_size == header.stored_size:
            note += " (its size cannot confirm that it was labelled so)"
        notes.append(note)

    if decode or header.has_over_8_bits or header.is_truncated:
        size = read_image(path, annotated, notes).shape[:2]
    return size, list(dict.fromkeys(notes))


def _read_header(path: Path) -> _Header:
    try:
        with Image.open(path) as image:
            return _Header(
                stored_size=(image.height, image.width),
                exif=_read_exif(image),
                has_transparency=image.has_transparency_data,
                # Pillow opens 16-bit colour as RGB, and names the depth only in its decoder's mode.
                has_over_8_bits=image.mode.startswith(("I", "F")) or ";16" in str(image.tile),
                is_truncated=_lacks_end_marker(path, image.format),
            )
    except Image.DecompressionBombError:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels. Shrink it.") from None
    except (OSError, ValueError, SyntaxError) as error:
        # Pillow's messages end with the path in quotes, which ours has already.
        cause = getattr(error, "strerror", None) or first_line(error).partition(" '")[0]
        raise InputError(f"{path} cannot be read as an image ({cause}). {_FIX}") from None


def _read_exif(image: Image.Image) -> Mapping[int, Any]:
    if image.format == "TIFF":
        return {}  # Decoders always turn a TIFF, so its size is the turned one already.
    if image.format == "PNG" and "exif" not in image.info:
        return {}  # Pillow would decode the whole file in search of a tag.
    return image.getexif()


def _lacks_end_marker(path: Path, image_format: str | None) -> bool:
    if image_format is None or image_format not in _END_MARKERS:
        return False
    marker = _END_MARKERS[image_format]
    with path.open("rb") as file:
        file.seek(-len(marker), os.SEEK_END)
        return file.read() != marker


def _check_size(path: Path, annotated: Size, actual: tuple[int, ...]) -> None:
    if annotated != actual:
        raise InputError(
            f"{path} is {actual[1]}x{actual[0]}, but annotated as {annotated[1]}x{annotated[0]}. "
            "Use the image that was labelled, or correct its record."
        )
