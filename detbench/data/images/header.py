"""What each format's reader returns, and how it refuses a file."""

import os
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from numpy.typing import NDArray

from detbench.data.images.resize import Size

Samples = NDArray[Any]  # [H, W] grey or [H, W, 3] RGB; uint8 or uint16


class Header(NamedTuple):
    """What an image file tells without being decoded, and the means to decode it."""

    format: str
    stored_size: Size  # before any turn
    orientation: int  # as EXIF numbers them
    decode: Callable[[], Samples]  # works while the file is open; does not turn
    has_16_bits: bool = False
    has_transparency: bool = False
    has_more_pages: bool = False
    lacks_end: bool = False  # The file ends early, though perhaps after its last pixel.


class Unsupported(Exception):
    """A file may be sound, but cannot be read rightly. The text continues "FILE ..."."""


class Damaged(Exception):
    """A file breaks the rules of its format. The text says how."""


def file_size(file: IO[bytes]) -> int:
    return file.seek(0, os.SEEK_END)


def read_at(file: IO[bytes], offset: int, count: int) -> bytes:
    """Read so many bytes, all of which must be there."""
    if offset + count > file_size(file):
        raise Damaged("it ends early")
    file.seek(offset)
    return file.read(count)


def ends_with(file: IO[bytes], marker: bytes) -> bool:
    return read_at(file, file_size(file) - len(marker), len(marker)) == marker
