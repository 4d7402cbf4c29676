"""Reads the tags of TIFF files and EXIF blocks, and decides how an image is turned.

Pillow parses every tag, and warns or gives up at an odd one. Here only those asked for are read.
"""

import io
import re
import struct
from contextlib import suppress
from typing import IO

from PIL.ExifTags import Base as Tag

from detbench.data.images.header import Damaged, read_at
from detbench.data.images.resize import Pixels, mirrored, transposed

UPRIGHT = 1
SIDES_SWAPPED = (5, 6, 7, 8)
_ROWS_REVERSED = (3, 4, 6, 7)  # before the sides are swapped
_COLUMNS_REVERSED = (2, 3, 7, 8)
_ORIENTATIONS = range(1, 9)

EXIF_PREFIX = b"Exif\0\0"
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation(?:=["']|>)([1-8])""")

_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_BIGTIFF_VERSION = 43
RATIONAL = 5
# The `struct` code of each type that holds whole numbers. A rational is two of them.
_CODES = {1: "B", 2: "B", 3: "H", 4: "I", RATIONAL: "I", 6: "b", 7: "B", 8: "h", 9: "i", 16: "Q"}


class Directory:
    """The tags of one page: the first, or the one at `offset`."""

    def __init__(self, file: IO[bytes], offset: int | None = None) -> None:
        self._file = file
        self.byte_order_mark = read_at(file, 0, 2)
        if self.byte_order_mark not in _BYTE_ORDERS:
            raise Damaged("it gives no byte order")
        self.byte_order = _BYTE_ORDERS[self.byte_order_mark]
        is_big = self._unpack("H", 2) == (_BIGTIFF_VERSION,)
        self._pointer = "Q" if is_big else "I"
        pointer_size = self._size(self._pointer)
        if offset is None:
            (offset,) = self._unpack(self._pointer, pointer_size)
        count_code = "Q" if is_big else "H"
        (count,) = self._unpack(count_code, offset)
        entry = struct.Struct(f"{self.byte_order}HH{self._pointer}{pointer_size}s")
        start = offset + self._size(count_code)
        self._end = start + count * entry.size
        entries = entry.iter_unpack(read_at(file, start, self._end - start))
        self._entries = {tag: rest for tag, *rest in entries if rest[0] in _CODES}

    def __contains__(self, tag: int) -> bool:
        return tag in self._entries

    def numbers(self, tag: int) -> tuple[int, ...]:
        """Return a tag's values, or none if it is absent."""
        if tag not in self:
            return ()
        content = self.content(tag)
        code = _CODES[self._entries[tag][0]]
        return struct.unpack(f"{self.byte_order}{len(content) // self._size(code)}{code}", content)

    def number(self, tag: int, default: int) -> int:
        return next(iter(self.numbers(tag)), default)

    def content(self, tag: int) -> bytes:
        """Return the bytes of a tag's values."""
        kind, count, field = self._entries[tag]
        length = count * self._size(_CODES[kind])
        if kind == RATIONAL:
            length *= 2
        if length <= len(field):
            return field[:length]
        (offset,) = struct.unpack(self.byte_order + self._pointer, field)
        return read_at(self._file, offset, length)

    def has_next(self) -> bool:
        with suppress(Damaged):
            return any(self._unpack(self._pointer, self._end))
        return False

    def _size(self, code: str) -> int:
        return struct.calcsize(self.byte_order + code)

    def _unpack(self, code: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(self.byte_order + code, read_at(self._file, offset, self._size(code)))


def find_orientation(exif: bytes | Directory, xmp: bytes) -> int:
    """Return the orientation that EXIF gives, or else XMP. What is malformed counts as absent."""
    with suppress(Damaged):
        if isinstance(exif, bytes):
            exif = Directory(io.BytesIO(exif.removeprefix(EXIF_PREFIX)))
        if Tag.Orientation in exif:
            return valid_orientation(exif.number(Tag.Orientation, UPRIGHT))
    match = _XMP_ORIENTATION.search(xmp)
    return int(match[1]) if match else UPRIGHT


def valid_orientation(value: int) -> int:
    return value if value in _ORIENTATIONS else UPRIGHT


def turn(pixels: Pixels, orientation: int) -> Pixels:
    """Return stored pixels as a viewer shows them."""
    if orientation in _ROWS_REVERSED:
        pixels = mirrored(pixels, 0)
    if orientation in _COLUMNS_REVERSED:
        pixels = mirrored(pixels, 1)
    if orientation in SIDES_SWAPPED:
        pixels = transposed(pixels)
    return pixels
