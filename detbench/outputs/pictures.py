"""Encodes pictures with a mark, and recognises them again.

The mark is a comment that holds a checksum of the rest of the file. So a picture that someone has
edited is theirs, even if the editor has kept the comment.
"""

import io
import struct
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

_FORMATS = {".jpg": "JPEG", ".png": "PNG"}
_MARK_OFFSETS = {".jpg": 20, ".png": 33}  # after the JFIF segment, and after the IHDR chunk
_MARK_TEXT = b"detbench"

# What the pictures of release 0.1.0 have in common.
_MIN_LONG_SIDE = 480
_DEMO_SIZE = (480, 384)
_JPEG_TABLES_END = 158  # Up to here, Pillow's JPEG files differ only by their quality.
_MIN_GAP_BRIGHTNESS = 230
_MAX_MEAN_DIFFERENCE = 2  # between two drawings of one thing, in levels of 255


def encode_picture(picture: Image.Image, suffix: str, *, quality: int = 75) -> bytes:
    """Return the content of a marked .jpg or .png file."""
    buffer = io.BytesIO()
    picture.save(buffer, _FORMATS[suffix], quality=quality)
    return with_mark(buffer.getvalue(), suffix)


def has_mark(path: Path) -> bool:
    offset = _MARK_OFFSETS[path.suffix]
    mark_length = len(_mark(b"", path.suffix))
    with path.open("rb") as file:
        before = file.read(offset)
        mark = file.read(mark_length)
        return _MARK_TEXT in mark and mark == _mark(before + file.read(), path.suffix)


def with_mark(content: bytes, suffix: str) -> bytes:
    offset = _MARK_OFFSETS[suffix]
    return content[:offset] + _mark(content, suffix) + content[offset:]


def _mark(content: bytes, suffix: str) -> bytes:
    """Return a JPEG comment segment or a PNG text chunk, with the checksum of a file's content."""
    text = b"%b %08x" % (_MARK_TEXT, zlib.crc32(content))
    if suffix == ".jpg":
        return b"\xff\xfe" + struct.pack(">H", len(text) + 2) + text
    data = b"Software\0" + text
    chunk = b"tEXt" + data
    return struct.pack(">I", len(data)) + chunk + struct.pack(">I", zlib.crc32(chunk))


def is_release_jpeg(path: Path, *, quality: int) -> bool:
    """Tell whether Pillow saved a file at this quality, without metadata, at a picture's size."""
    with path.open("rb") as file:
        if file.read(_JPEG_TABLES_END) != _jpeg_tables(quality):
            return False
        _marker_and_depth = file.read(5)
        height = int.from_bytes(file.read(2))
        width = int.from_bytes(file.read(2))
    return max(height, width) >= _MIN_LONG_SIDE


@cache
def _jpeg_tables(quality: int) -> bytes:
    buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()[:_JPEG_TABLES_END]


def is_release_demo_picture(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_MARK_OFFSETS[".png"])
    return b"IHDR" + struct.pack(">II", *_DEMO_SIZE) in header


def is_side_by_side(path: Path) -> bool:
    """Tell whether a white strip runs down the middle, as between labels and detections."""
    pixels = _pixels(path.read_bytes())
    return pixels is not None and pixels[:, pixels.shape[1] // 2].mean() >= _MIN_GAP_BRIGHTNESS


def look_alike(path: Path, other: bytes) -> bool:
    first = _pixels(path.read_bytes())
    second = _pixels(other)
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool(np.abs(first - second).mean() < _MAX_MEAN_DIFFERENCE)


def size_of(jpeg: Path) -> tuple[int, int] | None:
    """Return a picture's width and height, or None if it cannot be decoded."""
    pixels = _pixels(jpeg.read_bytes())
    return None if pixels is None else (pixels.shape[1], pixels.shape[0])


def _pixels(jpeg: bytes) -> np.ndarray | None:
    try:
        with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
            return np.asarray(image.convert("RGB"), np.int16)
    except (OSError, Image.DecompressionBombError):
        return None
