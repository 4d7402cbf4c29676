"""Reads JPEG files. Pillow gets them without their metadata, so nothing odd in it can matter."""

import io
import struct
from collections.abc import Iterator
from functools import partial
from typing import IO

from PIL.JpegImagePlugin import JpegImageFile

from detbench.data.images.header import Damaged, Header, Samples, Unsupported, ends_with
from detbench.data.images.samples import samples_of
from detbench.data.images.tags import EXIF_PREFIX, find_orientation

SIGNATURES = (b"\xff\xd8\xff",)
_START = b"\xff\xd8"
_END = b"\xff\xd9"

_SCAN = 0xDA
_APP0 = 0xE0
_APP1 = 0xE1
_APP14 = 0xEE
_METADATA = (*range(_APP0, 0xF0), 0xFE)
_WITHOUT_CONTENT = (0x00, 0x01, *range(0xD0, 0xDA), 0xFF)
_FRAMES = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA)
_UNSUPPORTED_FRAMES = {
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical JPEG"),
    0xCB: "lossless arithmetic JPEG",
    0xF7: "JPEG-LS",
}
# These segments tell the colour space: each one's start, and the length from which it counts.
_COLOUR_SEGMENTS = {_APP0: (b"JFIF\0", 14), _APP14: (b"Adobe", 12)}
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_CHANNEL_COUNTS = (1, 3, 4)


def read_header(file: IO[bytes]) -> Header:
    kept = [_START]
    exif = xmp = frame = b""
    for marker, content in _segments(file):
        if marker in _UNSUPPORTED_FRAMES:
            compression = _UNSUPPORTED_FRAMES[marker]
            raise Unsupported(f"has {compression} compression. Convert it to PNG or plain JPEG.")
        if marker in _FRAMES:
            frame = content
        elif marker == _APP1 and content.startswith(EXIF_PREFIX):
            exif = exif or content
        elif marker == _APP1 and content.startswith(_XMP_PREFIX):
            xmp = content
        if _affects_pixels(marker, content):
            kept.append(struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content)
    scan_start = file.tell()
    lacks_end = _lacks_end(file, scan_start)
    return Header(
        format="JPEG",
        stored_size=_size_in(frame),
        orientation=find_orientation(exif, xmp),
        decode=partial(_decode, file, b"".join(kept), scan_start),
        lacks_end=lacks_end,
    )


def _segments(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and content of each segment, up to the first scan's. Skip stray bytes."""
    file.seek(len(_START))
    marker = 0
    while marker != _SCAN:
        previous = marker = 0
        while previous != 0xFF or marker in _WITHOUT_CONTENT:
            previous = marker
            (marker,) = _read(file, 1)
        length = int.from_bytes(_read(file, 2), "big")
        yield marker, _read(file, max(length - 2, 0))


def _read(file: IO[bytes], count: int) -> bytes:
    content = file.read(count)
    if len(content) < count:
        raise Damaged("it ends before its first pixel")
    return content


def _affects_pixels(marker: int, content: bytes) -> bool:
    if marker in _COLOUR_SEGMENTS:
        prefix, min_length = _COLOUR_SEGMENTS[marker]
        return content.startswith(prefix) and len(content) >= min_length
    return marker not in _METADATA


def _size_in(frame: bytes) -> tuple[int, int]:
    """Return the size that a frame's header gives. Refuse a frame that Pillow cannot decode."""
    if not frame:
        raise Damaged("it gives no size")
    bits, height, width, channels = struct.unpack_from(">BHHB", frame)
    if bits != 8:
        raise Unsupported(f"is a JPEG with {bits}-bit pixels. Convert it to PNG.")
    if channels not in _CHANNEL_COUNTS:
        raise Unsupported(f"is a JPEG with {channels} channels. Convert it to grey or RGB.")
    if not height:
        raise Unsupported("is a JPEG whose layout puts its height last. Convert it to PNG.")
    return height, width


def _lacks_end(file: IO[bytes], scan_start: int) -> bool:
    if ends_with(file, _END):
        return False
    file.seek(scan_start)  # Phones append other things, such as a video.
    return _END not in file.read()


def _decode(file: IO[bytes], segments: bytes, scan_start: int) -> Samples:
    file.seek(scan_start)
    # With an end marker, the decoder fills in what a truncated file lacks.
    content = b"".join([segments, file.read(), _END])
    image = JpegImageFile(io.BytesIO(content))
    image.decodermaxblock = len(content)  # Arithmetic decoding cannot wait for more input.
    return samples_of(image)
