"""Encodes pictures with a mark, and recognises them again.

The mark is a comment that holds a checksum of the rest of the file. So a picture that someone has
edited is theirs, even if the editor has kept the comment.
"""

import io
import struct
import zlib
from pathlib import Path

from PIL import Image

_FORMATS = {".jpg": "JPEG", ".png": "PNG"}
_MARK_OFFSETS = {".jpg": 20, ".png": 33}  # after the JFIF segment, and after the IHDR chunk
_MARK_TEXT = b"detbench"


def encode_picture(picture: Image.Image, suffix: str, *, quality: int = 75) -> bytes:
    """Return the content of a marked .jpg or .png file."""
    buffer = io.BytesIO()
    picture.save(buffer, _FORMATS[suffix], quality=quality)
    content = buffer.getvalue()
    offset = _MARK_OFFSETS[suffix]
    return content[:offset] + _mark(content, suffix) + content[offset:]


def has_mark(path: Path) -> bool:
    offset = _MARK_OFFSETS[path.suffix]
    mark_length = len(_mark(b"", path.suffix))
    with path.open("rb") as file:
        before = file.read(offset)
        mark = file.read(mark_length)
        return _MARK_TEXT in mark and mark == _mark(before + file.read(), path.suffix)


def _mark(content: bytes, suffix: str) -> bytes:
    """Return a JPEG comment segment or a PNG text chunk, with the checksum of a file's content."""
    text = b"%b %08x" % (_MARK_TEXT, zlib.crc32(content))
    if suffix == ".jpg":
        return b"\xff\xfe" + struct.pack(">H", len(text) + 2) + text
    data = b"Software\0" + text
    chunk = b"tEXt" + data
    return struct.pack(">I", len(data)) + chunk + struct.pack(">I", zlib.crc32(chunk))
